import copy
import io
import math
from pathlib import Path

import pytest
import torch
from torch import nn, randn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torchx_ops as tx
from tests.drop_in.models import HOLES, RIGHT, OwnLayer, Tagged, encoder, layer, transformer, twins
from tests.nn.compare import results
from tests.ops.harness import kernels

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|mismatched)")

BIAS = torch.arange(36.0).sin().view(6, 6).double()


def as_float(mask, hidden=-math.inf):
    return torch.zeros(mask.shape, dtype=torch.float64).masked_fill(mask, hidden)


MODELS = {
    "encoder": (encoder, lambda m, x: m(x, src_key_padding_mask=RIGHT)),
    "transformer": (transformer, lambda m, x: m(x, x, tgt_mask=BIAS, src_key_padding_mask=HOLES)),
    "attention": (lambda: nn.MultiheadAttention(8, 2), lambda m, x: m(x, x, x)),
    "lstm": (lambda: nn.LSTM(8, 5, 2, bidirectional=True), lambda m, x: m(x)),
    "rnn": (lambda: nn.RNN(8, 5, nonlinearity="relu"), lambda m, x: m(x)),
    "subclass": (Tagged, lambda m, x: m(x)),
    "lstm-cell": (lambda: nn.LSTMCell(8, 5), lambda m, x: m(x[0])),
    "gru-cell": (lambda: nn.GRUCell(8, 5), lambda m, x: m(x[0])),
}


@pytest.mark.parametrize("name", MODELS)
def test_same_results_everywhere_after_a_copy_and_a_pickle(name):
    make, run = MODELS[name]
    (ours, theirs), x, file = twins(make()), randn(3, 6, 8).double(), io.BytesIO()
    torch.save(copy.deepcopy(ours), file)
    ours = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert set(tx.acceleration_report(ours).values()) == {"accelerated"}

    def call(module, x):
        return tuple(tree_leaves(run(module, x)))

    assert_close(results(ours, call, [x]), results(theirs, call, [x]))
    with torch.no_grad():  # where torch has a fast path around its submodules
        assert_close(call(ours.eval(), x), call(theirs.eval(), x))
        assert kernels(lambda: call(ours, x))


@pytest.mark.parametrize(
    "module",
    [
        nn.ZeroPad1d(2),
        nn.ConstantPad2d((1, 2, 3, -1), 0.5),
        nn.ReflectionPad2d(3),
        nn.ReplicationPad3d(1),
        nn.CircularPad2d(2),
    ],
    ids=str,
)
def test_padding_modules(module):
    ours, x = copy.deepcopy(tx.accelerate(copy.deepcopy(module))), randn(2, 4, 130, 130)
    assert (
        ours(x).equal(module(x))
        and repr(ours) == repr(module)
        and kernels(lambda: ours(x)) == {"pad"}
    )
    assert ours(x[..., :9]).equal(module(x[..., :9]))


def test_parameters_hooks_and_modes_stay(our_kernels):
    model = nn.Sequential(layer(), nn.Dropout(0.5), Tagged())
    model[2].eval()
    before, seen = list(model.parameters()), []
    model[0].self_attn.register_forward_hook(lambda *call: seen.append(call))
    assert tx.accelerate(tx.accelerate(model)) is model
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert {"attention", "dropout", "recurrent"} <= kernels(lambda: model(randn(3, 6, 8)))
    assert len(seen) == 1 and not model[2].training and isinstance(model[2], Tagged)


def test_report_says_what_was_left_and_why():
    modules = [
        layer(OwnLayer),
        weight_norm(nn.GRU(2, 2), "weight_hh_l0"),
        nn.Dropout(inplace=True),
        nn.ReLU(),
    ]
    report = tx.acceleration_report(tx.accelerate(nn.ModuleList(modules)))
    assert (
        report["0"] == "left alone: it has its own forward"
        and report["0.self_attn"] == "accelerated"
    )
    assert "parametrizations" in report["1"] and "in place" in report["2"] and "3" not in report


@pytest.mark.parametrize("make", [encoder, layer])
@pytest.mark.parametrize(
    "padding", [RIGHT, HOLES, as_float(HOLES)], ids=["right", "holes", "float"]
)
@pytest.mark.parametrize(
    "masks",
    [(None, False), (BIAS, False), (torch.ones(6, 6).triu(1).bool(), True)],
    ids=["none", "bias", "causal"],
)
def test_skipped_padding_is_zero_and_real_tokens_are_the_same(make, padding, masks):
    ours, theirs = twins(make(), skip_padding=True)
    x, hidden = randn(3, 6, 8).double(), (padding != 0)[..., None]

    def call(module, x):
        return module(x, masks[0], padding, masks[1])

    expected = results(theirs, lambda *given: call(*given).masked_fill(hidden, 0), [x])
    assert_close(results(ours, call, [x.masked_fill(hidden, math.nan)]), expected)
    assert tx.acceleration_report(ours)[""] == "accelerated, and skips padding"


def test_nothing_is_skipped_on_a_finite_bias_or_around_a_layer_that_mixes_tokens():
    x = randn(3, 6, 8).double()
    for model, padding in ((encoder(), as_float(HOLES, -3)), (encoder(OwnLayer), HOLES)):
        ours, theirs = twins(model, skip_padding=True)
        assert_close(ours(x, src_key_padding_mask=padding), theirs(x, src_key_padding_mask=padding))


@pytest.mark.parametrize(
    ("memory", "skips"), [(None, False), (RIGHT, False), (HOLES, True), (as_float(HOLES), True)]
)
def test_encoder_skips_only_what_the_decoder_cannot_see(memory, skips):
    (ours, theirs), x = twins(transformer(), skip_padding=True), randn(3, 6, 8).double()

    def call(module, x):
        return module(x, x, src_key_padding_mask=HOLES, memory_key_padding_mask=memory)

    assert_close(results(ours, call, [x]), results(theirs, call, [x]))
    assert ("varlen_attention" in kernels(lambda: call(ours, x))) == skips


def test_encoder_beside_cross_attention_keeps_its_padding():
    model = tx.accelerate(
        nn.ModuleList([encoder(), nn.MultiheadAttention(8, 2)]), skip_padding=True
    )
    assert model[0](randn(3, 6, 8), src_key_padding_mask=HOLES).all()
    assert "skips none" in tx.acceleration_report(model)["0"]


def test_the_last_call_decides():
    model, x = tx.accelerate(encoder(), skip_padding=True), randn(3, 6, 8)
    assert not model(x, src_key_padding_mask=HOLES)[HOLES].any()
    assert tx.accelerate(model)(x, src_key_padding_mask=HOLES).all()
    assert tx.acceleration_report(model)[""] == "accelerated"


def test_report_says_what_skipping_assumes_and_where_it_does_nothing():
    def verdict(model, name=""):
        return tx.acceleration_report(tx.accelerate(model, skip_padding=True))[name]

    assert "assumption that the code around it" in verdict(nn.ModuleList([encoder()]), "0")
    assert "may mix tokens, so it skips no padding" in verdict(encoder(OwnLayer))
    assert "skip_padding has no effect" in verdict(nn.Sequential(nn.LSTM(2, 2)))
    assert "skip_padding has no effect" in verdict(nn.LSTM(2, 2))
    custom = transformer()
    custom.decoder.layers[0].register_forward_pre_hook(lambda *call: None)
    assert "skips none" in verdict(custom)


def test_report_follows_the_model():
    model = encoder()
    assert set(tx.acceleration_report(model).values()) == {"left alone: accelerate was not called"}
    tx.accelerate(model).layers[1]._ff_block = torch.zeros_like
    report = tx.acceleration_report(model)
    assert report["layers.0"] == "accelerated" and "is replaced" in report["layers.1"]
    assert tx.acceleration_report(tx.nn.GRU(2, 2)) == {"": "accelerated"}


@pytest.mark.parametrize("make", [*(make for make, _ in MODELS.values()), lambda: nn.ZeroPad1d(1)])
def test_restore_is_the_exact_inverse(make):
    model = nn.Sequential(make(), tx.nn.Linear(2, 2))
    before = [(type(each), set(vars(each))) for each in model.modules()]
    assert tx.restore(tx.accelerate(model, skip_padding=True)) is model
    assert [(type(each), set(vars(each))) for each in model.modules()] == before


def test_restore_reaches_under_a_later_parametrization():
    model = tx.restore(weight_norm(tx.accelerate(nn.Linear(2, 2))))
    assert type(model).__mro__[1] is nn.Linear


def test_a_restored_model_has_torchs_exact_classes():
    model = tx.restore(tx.accelerate(nn.Sequential(nn.Linear(2, 2), nn.LSTM(2, 2))))
    assert [type(each) for each in model] == [nn.Linear, nn.LSTM]
    assert torch.fx.symbolic_trace(model)(randn(3, 2))[0].shape == (3, 2)


@pytest.mark.parametrize("function", [tx.accelerate, tx.restore, tx.acceleration_report])
def test_what_is_no_module_is_refused(function):
    with pytest.raises(TypeError, match="Module or a transformers pipeline, got dict"):
        function({})


def test_modules_pickled_by_release_0_1_give_what_they_gave():
    stored = torch.load(Path(__file__).parents[1] / "fixtures/modules_0.1.pt", weights_only=False)
    for model, arguments, expected in stored.values():
        assert_close(model(*arguments), expected)
    assert len(stored) == 6
