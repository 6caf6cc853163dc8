import copy
import math
import pickle

import pytest
import torch
from torch import nn, randn, tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torchx_ops as tx
from tests.nn.compare import results
from tests.ops.harness import KernelCalls

LENGTHS = tensor([3, 6, 1, 6, 2])
LAYERS = [
    ("LSTM", {}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3, "bias": False}),
    ("GRU", {"num_layers": 3, "bidirectional": True}),
    ("GRU", {"batch_first": True, "bias": False}),
    ("RNN", {"num_layers": 2, "batch_first": True}),
    ("RNN", {"nonlinearity": "relu", "bidirectional": True}),
]
every_layer = pytest.mark.parametrize(("kind", "options"), LAYERS, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def twins(kind, device="cpu", **options):
    modules = []
    for package in (tx.nn, nn):
        torch.manual_seed(1)
        modules.append(getattr(package, kind)(4, 5, **options).to(device, torch.float64))
    assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=0)
    return modules


def operands(module, batch=(5,)):
    """The input, then the initial states."""
    shape = (*batch, 6, 4) if module.batch_first else (6, *batch, 4)
    widths = (module.proj_size or 5, 5)[: 1 + (module.mode == "LSTM")]
    shapes = [shape, *((module.num_layers * (1 + module.bidirectional), *batch, n) for n in widths)]
    return [randn(shape).to(module.weight_hh_l0) for shape in shapes]


def as_hx(states):
    return None if not states else states[0] if len(states) == 1 else states


def run(module, x, *states, **options):
    return tuple(tree_leaves(module(x, as_hx(states), **options)))


def run_packed(batch_first, lengths, enforce_sorted=False):
    def call(module, x, *states):
        packed = pack_padded_sequence(x, lengths, batch_first, enforce_sorted)
        output, final = module(packed, as_hx(states))
        return pad_packed_sequence(output, batch_first)[0], *tree_leaves(final)

    return call


@pytest.mark.kernel
@every_layer
@pytest.mark.parametrize("batch", [(5,), ()], ids=["batched", "unbatched"])
def test_equals_torch(kind, options, batch, device):
    ours, theirs = twins(kind, device, **options)
    inputs = operands(ours, batch)
    assert repr(ours) == repr(theirs)
    assert_close(results(ours.eval(), run, inputs), results(theirs, run, inputs))
    assert_close(ours(inputs[0]), theirs(inputs[0]))


@every_layer
@pytest.mark.parametrize("in_order", [False, True])
def test_packed_sequences_equal_torch(kind, options, in_order, device):
    ours, theirs = twins(kind, device, **options)
    lengths = LENGTHS.sort(descending=True)[0] if in_order else LENGTHS
    call, inputs = run_packed(ours.batch_first, lengths, in_order), operands(ours)
    assert_close(results(ours, call, inputs), results(theirs, call, inputs))


@pytest.mark.kernel
@every_layer
def test_lengths_equal_torchs_packing_and_padding_is_never_read(kind, options, device):
    ours, theirs = twins(kind, device, **options)
    x, *states = operands(ours)
    padding = (torch.arange(6)[:, None] >= LENGTHS).transpose(0, int(ours.batch_first))[..., None]
    dirty = x.masked_fill(padding.to(device), math.nan)
    actual = results(ours, lambda *call: run(*call, lengths=LENGTHS), [dirty, *states])
    assert_close(actual, results(theirs, run_packed(ours.batch_first, LENGTHS), [x, *states]))


def toy(kind=tx.nn.LSTM, **options):
    module = kind(1, 1, bias=False, **options).double()
    for name, weight in module.named_parameters():
        nn.init.constant_(weight, 0.5 if "hh" in name else 1)
    return module


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64, requires_grad=True)


def close(actual, expected):
    assert actual.flatten().tolist() == pytest.approx(expected, abs=5e-6)


def test_toy_row_of_length_zero_keeps_its_state():
    x, initial = ones(2, 2, 1), tensor([[[0.0], [0.25]]]).double()
    output, (h, c) = toy(batch_first=True)(x, (initial, initial), lengths=tensor([2, 0]))
    close(output, [0.369606, 0.602023, 0, 0])
    (output.sum() + h.sum()).backward()
    assert h[0, 1] == c[0, 1] == 0.25 and x.grad[0].all() and not x.grad[1].any()


def test_toy_second_derivative():
    x = ones(1, 1)
    (slope,) = torch.autograd.grad(toy().eval()(x)[0], x, create_graph=True)
    close(torch.autograd.grad(slope, x)[0], [-0.22932])


def test_toy_peepholes():
    h, c = toy(tx.nn.LSTMCell, peephole=True)(ones(1), (0 * ones(1), ones(1)))
    close(torch.cat([c, h]), [1.551607, 0.847947])
    close(toy(peephole=True)(ones(1, 1), (0 * ones(1, 1), ones(1, 1)))[0], [0.847947])


def test_toy_replicas_keep_the_padded_width():
    lengths = tensor([[2, 1]])  # as DataParallel(dim=1) cuts them
    rows = [toy()(ones(2, 1, 1), lengths=part)[0] for part in lengths.chunk(2, 1)]
    close(torch.cat(rows, 1).transpose(0, 1), [0.369606, 0.602023, 0.369606, 0])


@pytest.mark.kernel
def test_reset_before_follows_its_formula(device):
    cell = tx.nn.GRUCell(4, 5, reset_before=True).to(device, torch.float64)
    layer = tx.nn.GRU(4, 5, reset_before=True).to(device, torch.float64)
    layer.load_state_dict({f"{name}_l0": x for name, x in cell.state_dict().items()})
    x, h = operands(layer)
    (u_r, u_z, u_n), (b_r, b_z, b_n) = cell.weight_hh.chunk(3), cell.bias_hh.chunk(3)
    state = h[0]
    for step, output in zip(x, layer(x, h)[0], strict=True):
        x_r, x_z, x_n = (step @ cell.weight_ih.T + cell.bias_ih).chunk(3, 1)
        r, z = (x_r + state @ u_r.T + b_r).sigmoid(), (x_z + state @ u_z.T + b_z).sigmoid()
        expected = (1 - z) * (x_n + (r * state) @ u_n.T + b_n).tanh() + z * state
        assert_close([output, cell(step, state)], [expected] * 2)
        state = expected


@pytest.mark.kernel
@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell"])
@pytest.mark.parametrize("batch", [(7,), ()])
@pytest.mark.parametrize("bias", [True, False])
def test_cells_equal_torch(kind, batch, bias, device):
    ours, theirs = twins(kind, device, bias=bias)
    inputs = [randn(*batch, n).to(ours.weight_hh) for n in (4, 5, 5)[: 2 + (kind == "LSTMCell")]]
    assert_close(results(ours, run, inputs), results(theirs, run, inputs))
    assert_close(ours(inputs[0]), theirs(inputs[0]))


@pytest.mark.kernel
def test_tiny_huge_and_nan_inputs(device):
    module = toy(tx.nn.RNN).to(device, torch.float32)
    x = tensor([1e-20, -3e-5, 0.02, 50, -1e30, math.inf, math.nan], device=device).view(1, -1, 1)
    assert_close(module(x)[0], x.tanh(), rtol=1e-6, atol=0, equal_nan=True)


def test_dropout_acts_between_layers_in_training_only():
    module, x = tx.nn.GRU(4, 5, 2, dropout=1.0), randn(6, 2, 4)
    assert module(x)[0].all() and module(x)[0].equal(module(2 * x)[0])
    assert not module.eval()(x)[0].equal(module(2 * x)[0])


def test_activations_are_kept_for_real_tokens_and_gradients_only():
    module, x = tx.nn.LSTM(4, 5), randn(6, 5, 4)
    for enabled, rows in ((True, LENGTHS.sum()), (False, 0)):
        with torch.set_grad_enabled(enabled), KernelCalls() as mode:
            module(x, lengths=LENGTHS)
        ((op, args),) = mode.calls
        assert [len(saved) for saved in op(*args)[3:]] == [rows] * 2


def test_backward_twice_and_after_changing_the_output():
    module, x = tx.nn.LSTM(4, 5), randn(6, 5, 4)
    loss = module(x)[0].relu_().sum()
    loss.backward(retain_graph=True)
    once = [weight.grad.clone() for weight in module.parameters()]
    loss.backward()
    assert_close([weight.grad for weight in module.parameters()], [2 * grad for grad in once])


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(("kind", "options"), [LAYERS[1], LAYERS[4]], ids=str)
def test_compiles_whole(kind, options, ragged, device):
    module = twins(kind, device, **options)[0]
    inputs, extra = operands(module), {"lengths": LENGTHS} if ragged else {}
    torch.compiler.reset()

    def gradients(call):
        outputs = run(call, *inputs, **extra)
        return outputs, torch.autograd.grad(
            sum(x.sin().sum() for x in outputs), list(module.parameters())
        )

    assert_close(gradients(torch.compile(module, fullgraph=True, dynamic=True)), gradients(module))


def test_lengths_under_vmap():
    module = twins("GRU", bidirectional=True)[0]
    x = randn(2, 6, 5, 4, dtype=torch.float64)
    mapped = torch.vmap(torch.func.grad(lambda x: module(x, lengths=LENGTHS)[0].sin().sum()))(x)
    sample = x[1].requires_grad_()
    assert_close(
        mapped[1], torch.autograd.grad(module(sample, lengths=LENGTHS)[0].sin().sum(), sample)[0]
    )


def test_copies_pickles_and_weight_norm():
    module, x = tx.nn.LSTM(4, 5, 2, peephole=True, bidirectional=True), randn(6, 2, 4)
    module.flatten_parameters()
    normed = nn.utils.parametrizations.weight_norm(copy.deepcopy(module), "weight_hh_l0")
    for other in (pickle.loads(pickle.dumps(module)), normed):
        assert_close(other(x), module(x))
