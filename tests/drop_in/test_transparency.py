"""After `accelerate`, the user's other code cannot tell."""

import copy
import inspect
import itertools

import pytest
import torch
from torch import nn, randn, tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import torchx_ops as tx
from tests.drop_in.models import HOLES, RIGHT, OnAConstant, encoder, layer, twins
from tests.ops.harness import kernels

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|mismatched|oneDNN)")


@pytest.fixture(autouse=True)
def our_kernels(our_kernels):
    """Small calls would go to torch."""


def alone(module, x):
    return module(x)


def packed(module, x):
    output, final = module(pack_padded_sequence(x, [3, 3, 2, 2, 1, 1]))
    return output.data, final


def pre_norm(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, 0.0, norm_first=True, **options)


def attention(**options):
    return nn.MultiheadAttention(8, options.pop("heads", 2), **options)


CALLS = {
    "linear": (lambda: nn.Linear(8, 5), alone),
    "layer-norm": (lambda: nn.LayerNorm(8), alone),
    "rms-norm": (lambda: nn.RMSNorm(8), alone),
    "dropout": (lambda: nn.Dropout(1.0), alone),
    "attention": (attention, lambda m, x: m(x, x, x)),
    "attention-batch-first": (lambda: attention(batch_first=True), lambda m, x: m(x, x, x, RIGHT)),
    "attention-odd-heads": (lambda: attention(batch_first=True, heads=1), lambda m, x: m(x, x, x)),
    "attention-cross": (
        lambda: attention(batch_first=True),
        lambda m, x: m(x[:, :2], x, x, None, False),
    ),
    "layer": (layer, alone),
    "layer-time-first": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0), alone),
    "pre-norm": (lambda: pre_norm(batch_first=True), alone),
    "pre-norm-time-first": (pre_norm, alone),
    "encoder": (encoder, lambda m, x: m(x, None, RIGHT)),
    "encoder-pre-norm": (lambda: nn.TransformerEncoder(pre_norm(batch_first=True), 2), alone),
    "transformer": (
        lambda: nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True),
        lambda m, x: m(x, x),
    ),
    "lstm": (lambda: nn.LSTM(8, 5, batch_first=True, bidirectional=True), alone),
    "lstm-projected": (lambda: nn.LSTM(8, 5, 2, proj_size=3), alone),
    "lstm-packed": (lambda: nn.LSTM(8, 5), packed),
    "gru": (lambda: nn.GRU(8, 5, 2, batch_first=True), alone),
    "gru-packed": (lambda: nn.GRU(8, 5), packed),
    "gru-unbatched": (lambda: nn.GRU(8, 5, batch_first=True), lambda m, x: m(x[0])),
    "rnn": (lambda: nn.RNN(8, 5, batch_first=True), alone),
    "lstm-cell": (lambda: nn.LSTMCell(8, 5), lambda m, x: m(x[0])),
    "gru-cell": (lambda: nn.GRUCell(8, 5), lambda m, x: m(x[0])),
    "circular": (lambda: nn.CircularPad2d(2), lambda m, x: m(x[None])),
    "reflection": (lambda: nn.ReflectionPad2d(2), lambda m, x: m(x[None])),
    "replication": (lambda: nn.ReplicationPad1d(2), alone),
    "constant": (lambda: nn.ConstantPad2d(2, 0.5), lambda m, x: m(x[None])),
}
each_call = pytest.mark.parametrize("name", CALLS)


def pair(name):
    theirs = CALLS[name][0]()
    return tx.accelerate(copy.deepcopy(theirs)), theirs, CALLS[name][1]


def form(x):
    return (
        x.dtype,
        x.shape,
        [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1],
    )


@each_call
@pytest.mark.parametrize("precision", ["float32", "autocast", "autocast-of-bfloat16"])
def test_strides_and_types_are_torchs(name, precision):
    ours, theirs, call = pair(name)
    dtype = torch.bfloat16 if precision.endswith("bfloat16") else torch.float32
    orders = [(0, 1, 2), (1, 0, 2), (1, 2, 0)]
    for order, training, grad in itertools.product(orders, [True, False], [True, False]):
        x = torch.empty_permuted((3, 6, 8), order, dtype=dtype).normal_()
        with torch.autocast("cpu", enabled=precision != "float32"), torch.set_grad_enabled(grad):
            try:
                expected = call(theirs.train(training), x)
            except RuntimeError:  # some of torch's fast paths refuse autocast
                continue
            actual = call(ours.train(training), x)
        forms = [[form(y) for y in tree_leaves(z) if y is not None] for z in (actual, expected)]
        assert forms[0] == forms[1], (order, training, grad)
        if precision == "float32":
            assert_close(actual, expected)


@each_call
def test_class_looks_like_torchs(name):
    ours, theirs, _ = pair(name)
    assert (
        isinstance(ours, type(theirs)) and type(ours) is not type(theirs)
    ) or name == "transformer"
    assert repr(ours) == repr(theirs) and str(type(ours)) == str(type(theirs))
    names = [list(inspect.signature(each.forward).parameters) for each in (ours, theirs)]
    assert names[0][: len(names[1])] == names[1]


@each_call
def test_flop_counter_gets_torchs_counts(name):
    ours, theirs, call = pair(name)
    counts = []
    for model in (ours, theirs):
        with FlopCounterMode(display=False) as counter:
            tree_leaves(call(model, randn(3, 6, 8, requires_grad=True)))[0].sum().backward()
        counts.append(counter.get_flop_counts())
    assert counts[0] == counts[1] and (counts[0] or not name.startswith("gru"))


@each_call
def test_a_forward_patched_on_the_class_runs(name, monkeypatch):
    ours, theirs, call = pair(name)
    assert kernels(lambda: call(ours, randn(3, 6, 8)))
    monkeypatch.setattr(type(theirs), "forward", lambda *_: (tensor(7), tensor(7)))
    assert tree_leaves(call(ours, randn(3, 6, 8)))[0] == 7


def doubled(method):
    return lambda *args, **kwargs: 2 * method(*args, **kwargs)


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize(
    "path",
    ["_ff_block", "_sa_block", "forward", "linear1.forward", "norm2.forward", "dropout1.forward"],
)
def test_patches_inside_an_encoder_run(path, on_class, skip_padding, monkeypatch):
    (ours, theirs), x = twins(encoder(), skip_padding=skip_padding), randn(3, 6, 8).double()
    before, (owner, _, name) = theirs(x, None, HOLES), path.rpartition(".")
    targets = [model.layers[0].get_submodule(owner) for model in (theirs, ours)]
    for target in [type(targets[0])] if on_class else targets:
        monkeypatch.setattr(target, name, doubled(getattr(target, name)))
    assert_close(ours(x, None, HOLES), theirs(x, None, HOLES))
    assert not theirs(x, None, HOLES).equal(before)


def test_patched_helpers_of_recurrent_layers_run():
    seen, lstm = [], tx.accelerate(nn.LSTM(8, 5))
    lstm.check_forward_args = lambda *arguments: seen.append(1)
    lstm(randn(3, 6, 8))
    assert seen == [1]


@pytest.mark.parametrize("path", ["layers.1", "layers.1.linear2", "layers.1.self_attn"])
def test_compiled_submodules_run(path):
    (ours, theirs), x, ran = twins(encoder()), randn(3, 6, 8).double(), []

    def backend(graph, inputs):
        return lambda *arguments: (ran.append(1), graph(*arguments))[1]

    torch.compiler.reset()
    ours.get_submodule(path).compile(backend=backend)
    assert_close(ours(x), theirs(x))
    assert ran


@pytest.mark.parametrize(
    "name", ["linear", "layer-norm", "encoder", "gru", "lstm", "attention-batch-first"]
)
def test_compiles_whole(name):
    (ours, theirs, call), x = pair(name), randn(3, 6, 8)
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_close(
            call(torch.compile(ours, fullgraph=True, backend="aot_eager"), x), call(theirs, x)
        )


@pytest.mark.parametrize("training", [False, True])
def test_hooks_see_the_padded_batch(training):
    model, seen = tx.accelerate(encoder(), skip_padding=True).train(training), []
    for module in (model.layers[0].linear1, model.layers[1].norm2, model.norm):
        module.register_forward_hook(lambda _, args, output: seen.append(args[0].shape[:2]))
    assert not model(randn(3, 6, 8), None, HOLES)[HOLES].any()
    assert seen == [(3, 6)] * 3


def test_a_hook_sees_values_before_the_activation():
    model, seen = tx.accelerate(layer()), []
    model.linear1.register_forward_hook(lambda *call: seen.append(call[2]))
    model(randn(3, 6, 8))
    assert seen[0].min() < 0


def test_an_encoder_from_an_old_pickle_runs():
    (ours, theirs), x = twins(encoder().eval()), randn(3, 6, 8).double()
    for model in (ours, theirs):
        del model.use_nested_tensor, model.mask_check
    with torch.no_grad():
        assert_close(ours(x, None, RIGHT), theirs(x, None, RIGHT))


@pytest.mark.parametrize("make", [tx.nn.GRU, lambda *sizes: tx.accelerate(nn.GRU(*sizes))])
@pytest.mark.parametrize("sizes", [[1, 2, 3], [2, 1, 3], [3, 2], [4, 3, -1]])
def test_impossible_batch_sizes_are_refused(make, sizes):
    with pytest.raises(RuntimeError, match=r"GRU: batch_sizes must .* never rise"):
        make(8, 5)(PackedSequence(randn(6, 8), tensor(sizes)))


def test_torchs_errors_for_padding_stay():
    with pytest.raises(RuntimeError, match="less than the corresponding input"):
        tx.accelerate(nn.ReflectionPad1d(9))(randn(3, 6, 8))


def outside_torch(kind):
    """fx keeps torch's own classes as leaves, and traces through any other."""
    return type(kind.__name__, (kind,), {})


@pytest.mark.parametrize("place", ["root", "leaf", "traced", "on a constant"])
@pytest.mark.parametrize(
    ("kind", "argument"),
    [
        (nn.Linear, (8, 5)),
        (nn.LayerNorm, (8,)),
        (nn.RMSNorm, (8,)),
        (nn.Dropout, (1.0,)),
        (nn.ReflectionPad1d, (2,)),
    ],
)
def test_fx_traces_torchs_graph(kind, argument, place):
    part = (kind if place in ("root", "leaf") else outside_torch(kind))(*argument)
    holder = OnAConstant if place == "on a constant" else nn.Sequential
    ours, theirs = twins(part if place == "root" else holder(part))
    assert "accelerated" in tx.acceleration_report(ours).values()
    traced, x = torch.fx.symbolic_trace(ours), randn(3, 6, 8).double()
    assert traced.code == torch.fx.symbolic_trace(theirs).code
    assert_close(traced(x), theirs(x))
