"""The routing tables: both sides of a row give one result, and keep the same promises."""

import re
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import randn, tensor
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import torchx_ops as tx
from benchmarks import routes
from tests.ops.harness import kernels
from torchx_ops.check.accuracy import as_tuple, composites, leaves, outputs_and_gradients
from torchx_ops.check.cases import CASES
from torchx_ops.ops import routing
from torchx_ops.ops.gated import activate
from torchx_ops.ops.higher_derivatives import with_higher_derivatives

# Torch's kernels are not held to our rule on hard values.
ROUTED_CASES = [
    case
    for case in CASES
    if not re.search(
        "^(crf|histogram|sequence_pool|linear)|-(large-mean|constant-rows|mixed-magnitudes)$",
        case.name,
    )
]


@pytest.fixture
def our_kernels():
    """Nothing is forced here."""


@contextmanager
def cpu_as_gpu(has_kernels=True):
    stand_ins = {"on_accelerator": lambda x: True, "has_kernels": lambda x: has_kernels}
    with mock.patch.multiple(routing, **stand_ins):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    """A device whose calls go through the table."""
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    if request.param == "cpu":
        with cpu_as_gpu():
            yield "cpu"
    elif torch.cuda.is_available():
        yield "cuda"
    else:
        pytest.skip("no GPU")


@pytest.fixture(params=["torch's side", "no kernels"])
def torchs_side(request, gpu):
    """The same device, with each call that torch can take going there."""
    if request.param == "no kernels":
        with mock.patch.object(routing, "has_kernels", lambda x: False):
            yield gpu
    else:
        with routing.forced("torch"):
            yield gpu


@contextmanager
def our_side():
    with routing.forced("ours"), mock.patch.object(routing, "has_kernels", lambda x: True):
        yield


def assert_same(actual, expected, tolerance):
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        error, size = (ours - theirs).double().norm(), theirs.double().norm()
        assert error <= tolerance * (size + 1)


def is_deterministic(case):
    """Whether it gives the same results on both sides."""
    inputs, state = case.inputs(torch.float32, "cpu"), torch.get_rng_state()
    case.function(*inputs)
    return torch.get_rng_state().equal(state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", ROUTED_CASES, ids=lambda case: case.name)
def test_torchs_side_gives_our_results(case, dtype, torchs_side):
    inputs = case.inputs(dtype, torchs_side)
    actual = outputs_and_gradients(case, inputs)
    assert all(x.isfinite().all() for x in actual)
    with our_side():
        if is_deterministic(case):
            tolerance = 2e-5 if dtype == torch.float32 else 4e-2
            assert_same(actual, outputs_and_gradients(case, inputs), tolerance)


def penalty_gradients(function, inputs, parameters=()):
    inputs = leaves(inputs)
    wanted = [*(x for x in inputs if x.requires_grad), *parameters]
    total = sum(x.float().sin().sum() for x in as_tuple(function(*inputs)))
    grads = torch.autograd.grad(total, wanted, create_graph=True, materialize_grads=True)
    penalty = sum(grad.float().square().sum() for grad in grads)
    return torch.autograd.grad(penalty, wanted, materialize_grads=True)


@pytest.mark.parametrize("case", [x for x in ROUTED_CASES if x.small], ids=lambda case: case.name)
def test_second_derivatives_on_torchs_side(case, torchs_side):
    with our_side():
        if not is_deterministic(case):
            pytest.skip("torch's dropout masks cannot be repeated")
        inputs = case.inputs(torch.float32, torchs_side)
        expected = penalty_gradients(case, inputs)
    assert_same(penalty_gradients(case, inputs), expected, 1e-4)


@pytest.mark.parametrize("kind", routing.GPU_ROUTES)
def test_each_row_decides_what_runs(kind, gpu):
    if gpu == "cpu" and kind.startswith("packed attention"):
        pytest.skip("torch has that kernel for CUDA alone")
    with torch.device(gpu):
        call = next(iter(routes.calls_of(kind).values()))()
    for side in ("ours", "torch"):
        with routing.forced(side):
            ran = kernels(lambda: call.function(*call.inputs)) - {"linear"}  # a CPU stand-in's
        assert bool(ran) == (side == "ours")


def swapped(module):
    return tx.accelerate(torch.nn.Sequential(module))


SMALL_CALLS = {
    "layer norm": lambda: partial(tx.layer_norm, normalized_shape=16, weight=torch.ones(16)),
    **{
        f"{name} gate": lambda name=name: lambda x: tx.gated(x.mT, x.mT, name)
        for name in ("relu", "silu", "gelu", "gelu_tanh")
    },
    "activation": lambda: partial(activate, activation="silu"),
    **{
        f"{mode} pad": lambda mode=mode: partial(tx.pad, pad=(1, 2), mode=mode)
        for mode in ("constant", "reflect", "replicate")
    },
    "LayerNorm module": lambda: swapped(torch.nn.LayerNorm(16)),
    "padding module": lambda: swapped(torch.nn.ZeroPad1d(2)),
    "Dropout module": lambda: swapped(torch.nn.Dropout(0.1)),
}


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("kind", sorted(routing.BREAK_EVEN.keys() - {"linear"}))
def test_a_call_under_its_break_even_size_goes_to_torch(kind, is_recorded, monkeypatch):
    monkeypatch.setattr(routing, "BREAK_EVEN", {kind: routing.BreakEven(64, 128)})
    function, rows = SMALL_CALLS[kind](), 8 if is_recorded else 4
    small, large = (randn(count, 16, requires_grad=is_recorded) for count in (rows - 1, rows))
    assert kernels(lambda: function(large)) and not kernels(lambda: function(small))
    with routing.forced("ours"):
        assert kernels(lambda: function(small))
        expected = function(small)
    actual = function(small)
    assert actual.stride() == expected.stride()
    if kind != "Dropout module":
        torch.testing.assert_close(actual, expected)


def test_checkpointing_repeats_a_swapped_dropouts_mask_at_any_size():
    dropout = swapped(torch.nn.Dropout(0.5))
    for power in range(1, 21):
        x = torch.ones(2**power, requires_grad=True)
        output = checkpoint(dropout, x, use_reentrant=True)
        output.sum().backward()
        assert x.grad.equal(output)


def test_sizes_and_the_compiler_choose_the_side(monkeypatch):
    monkeypatch.setitem(routing.GPU_ROUTES, "gated", routing.Route(100, fusible=True))
    graphs, small, large = [], randn(99), randn(100)
    with cpu_as_gpu(), routing.forced(""):
        assert not kernels(lambda: tx.gated(small, small))
        assert kernels(lambda: tx.gated(large, large)) == {"gated"}
        torch.compile(tx.gated, backend=lambda graph, _: graphs.append(graph) or graph)(
            large, large
        )
    assert "torchx_ops" not in graphs[0].code and "silu" in graphs[0].code


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["dense", "causal", "lengths", "mask", "packed", "packed window"])
def test_attention_keeps_its_promises(form, dtype, torchs_side):
    """NaN in padding is harmless, a query that sees no key gives 0, and derivatives go on."""
    lengths, offsets = tensor([9, 0, 4]), tensor([0, 9, 9, 13])
    real = (torch.arange(9) < lengths[:, None]).to(torchs_side)[:, None, :, None]
    operands = randn(3, 3, 2, 9, 16, dtype=dtype, device=torchs_side)
    if form.startswith("packed"):
        operands = randn(3, 13, 2, 16, dtype=dtype, device=torchs_side)
    elif form in ("lengths", "mask"):
        operands = operands.where(real, torch.nan)
    options = {
        "dense": {},
        "causal": {"is_causal": True, "causal_align": "bottom_right"},
        "lengths": {"query_lengths": lengths, "key_lengths": lengths},
        "mask": {"attn_mask": real & real.mT},
        "packed": {"is_causal": True},
        "packed window": {"window": (2, 1)},
    }[form]

    def attend(*operands):
        if not form.startswith("packed"):
            return tx.attention(*operands, **options)
        longest = {"max_query_length": 9, "max_key_length": 9}
        return tx.varlen_attention(*operands, offsets, offsets, **longest, **options)

    for derivatives in (outputs_and_gradients, penalty_gradients):
        actual = derivatives(attend, list(operands))
        with our_side(), composites():
            expected = derivatives(attend, list(operands))
        assert_same(actual, expected, 1e-4 if dtype == torch.float32 else 4e-2)


@pytest.mark.parametrize("form", ["dense", "batch first", "lengths", "PackedSequence", "autocast"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_keep_their_promises(kind, form, torchs_side):
    """Backward works in eval mode and twice, and an empty row keeps its state."""
    options = {"bidirectional": True, "batch_first": form == "batch first", "dropout": 0.5}
    module = getattr(tx.nn, kind)(5, 8, 2, **options).to(torchs_side).eval()
    inputs = [randn(4, 4, 5, device=torchs_side), *randn(2, 4, 4, 8, device=torchs_side)]
    lengths = tensor([2, 0, 4, 3])

    def run(x, h, c):
        if form == "PackedSequence":
            x = pack_padded_sequence(x, lengths.clamp(min=1), enforce_sorted=False)
        with torch.autocast(torchs_side, torch.bfloat16, enabled=form == "autocast"):
            hx = (h, c) if kind == "LSTM" else h
            output, final = module(x, hx, lengths=lengths if form == "lengths" else None)
        return output.data if form == "PackedSequence" else output, *as_tuple(final)

    def results():
        second = penalty_gradients(run, inputs, list(module.parameters()))
        return [*outputs_and_gradients(run, inputs), *second]

    assert not kernels(lambda: run(*inputs))
    actual = results()
    with our_side():
        assert_same(actual, results(), 4e-2 if form == "autocast" else 1e-4)


def test_dropout_between_recurrent_layers_survives_checkpointing(torchs_side):
    module, x = tx.nn.GRU(5, 5, 3, dropout=0.5).to(torchs_side), randn(4, 3, 5, device=torchs_side)

    def results(call):
        torch.manual_seed(1)
        return outputs_and_gradients(lambda x: call(module, call(module, x)[0]), [x])

    expected = results(lambda function, x: function(x))
    assert_same(results(partial(checkpoint, use_reentrant=False)), expected, 1e-6)
    assert not expected[0].equal(module.eval()(module(x)[0])[0])


@pytest.mark.parametrize("options", [{"scale": -1.0}, {"scale": 0.0}, {"dropout_p": 1.0}], ids=str)
def test_options_that_torchs_kernels_lack_stay_ours(options, gpu):
    x = randn(2, 2, 9, 16, dtype=torch.bfloat16, device=gpu)
    assert kernels(lambda: tx.attention(x, x, x, is_causal=True, **options)) == {"attention"}


def test_a_fused_kernel_always_gets_a_gradient():
    """Given none, cuDNN's attention returns uninitialised memory."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            ctx.slope = 2 * x
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.slope

    x = tensor([3.0], requires_grad=True)
    (output,) = with_higher_derivatives(lambda x: [Square.apply(x)], torch.square, [x])
    (grad,) = torch.autograd.grad(output, x, create_graph=True)
    assert (grad.item(), torch.autograd.grad(grad, x)[0].item()) == (6, 2)
