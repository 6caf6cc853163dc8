import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor
from torch.testing import assert_close

import torchx_ops as tx
from tests.nn.compare import randomize, results

OPTIONS = [
    {},
    {"batch_first": True, "bias": False},
    {"kdim": 5, "vdim": 7},
    {"add_bias_kv": True},
    {"add_zero_attn": True, "add_bias_kv": True, "batch_first": True},
]
PADDING = tensor([[0, 0, 0, 1, 1], [0, 1, 0, 0, 0], [0] * 5]).bool()
FUTURE = torch.ones(4, 5).triu(1).bool()
BIAS = torch.linspace(-2, 2, 120, dtype=torch.float64).sin().view(6, 4, 5)
MASKS = {
    "none": {},
    "padding": {"key_padding_mask": PADDING},
    "causal": {"attn_mask": FUTURE, "is_causal": True},
    "both": {"attn_mask": FUTURE, "key_padding_mask": PADDING, "is_causal": True},
    "floats": {"attn_mask": BIAS, "key_padding_mask": BIAS[:3, 0]},
    "bias-and-bool": {"attn_mask": BIAS, "key_padding_mask": PADDING},
    "bool-and-bias": {"attn_mask": FUTURE, "key_padding_mask": BIAS[:3, 0]},
}


def pair(**options):
    theirs = randomize(torch.nn.MultiheadAttention(8, 2, dtype=torch.float64, **options))
    ours = tx.nn.MultiheadAttention(8, 2, dtype=torch.float64, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def identity_module():
    module = tx.nn.MultiheadAttention(1, 1, bias=False)
    for weight in module.parameters():
        torch.nn.init.ones_(weight)
    return module


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("weights", ["none", "averaged", "per head"])
def test_equals_torch(options, masks, weights):
    ours, theirs = pair(**options)
    inputs = [randn(4, 3, 8), randn(5, 3, ours.kdim), randn(5, 3, ours.vdim)]
    inputs = [x.double().transpose(0, int(ours.batch_first)) for x in inputs]

    def call(module, *operands, **changes):
        arguments = {
            "need_weights": weights != "none",
            "average_attn_weights": weights == "averaged",
        }
        outputs = module(*operands, **{**arguments, **MASKS[masks], **changes})
        return tuple(x for x in outputs if x is not None)

    # Given the hint, torch hides the added keys that its own mask would show.
    hint = {"is_causal": False} if ours.bias_k is not None else {}
    expected = results(theirs, lambda *args: call(*args, **hint), inputs)
    assert_close(results(ours, call, inputs), expected)


@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched(batch_first):
    ours, theirs = pair(batch_first=batch_first)
    query, key = randn(4, 8).double(), randn(5, 8).double()
    masks = {"key_padding_mask": BIAS[0, 0], "attn_mask": BIAS[:2]}
    assert_close(ours(query, key, key, **masks), theirs(query, key, key, **masks))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_one_seed_gives_torchs_weights(options):
    states = []
    for kind in (tx.nn.MultiheadAttention, torch.nn.MultiheadAttention):
        torch.manual_seed(1)
        states.append(kind(8, 2, **options).state_dict())
    assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("need_weights", [False, True])
def test_causal_needs_no_mask(options, need_weights):
    module, _ = pair(**{**options, "batch_first": False})
    operands = [
        randn(4, 3, 8).double(),
        randn(5, 3, module.kdim).double(),
        randn(5, 3, module.vdim).double(),
    ]
    expected = module(*operands, need_weights=need_weights, attn_mask=FUTURE)
    assert_close(module(*operands, need_weights=need_weights, is_causal=True), expected)


def test_head_dim_of_its_own():
    module = randomize(tx.nn.MultiheadAttention(10, 3, batch_first=True, head_dim=7))
    x = randn(2, 5, 10)
    heads = F.linear(x, module.in_proj_weight, module.in_proj_bias).view(2, 5, 3, 3, 7)
    attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
    expected = module.out_proj(attended.transpose(1, 2).flatten(2))
    for clone in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(clone(x, x, x)[0], expected)
    options = {"kdim": 4, "vdim": 6, "add_bias_kv": True, "head_dim": 7}
    output, weights = tx.nn.MultiheadAttention(10, 3, **options)(x, randn(9, 5, 4), randn(9, 5, 6))
    assert (output.shape, weights.shape) == ((2, 5, 10), (5, 2, 10))


@pytest.mark.parametrize("need_weights", [False, True])
def test_query_that_sees_no_key(need_weights):
    module, value = identity_module(), tensor([[1.0], [2.0], [4.0]], requires_grad=True)
    hidden = tensor([[False, False, True], [True] * 3])
    output, _ = module(torch.zeros(2, 1), torch.ones(3, 1), value, None, need_weights, hidden)
    output.sum().backward()
    assert output.flatten().tolist() == [1.5, 0] and value.grad.flatten().tolist() == [0.5, 0.5, 0]
    assert all(weight.grad.isfinite().all() for weight in module.parameters())


def test_true_hides():
    value = tensor([[1.0], [2.0], [4.0]])
    assert identity_module()(torch.zeros(1, 1), value, value, tensor([True, True, False]))[0] == 4


@pytest.mark.parametrize("need_weights", [False, True])
def test_padding_may_hold_anything(need_weights):
    module, padding = identity_module(), tensor([False, False, True])
    inputs = [torch.zeros(1, 1), tensor([[1], [1], [math.nan]]), tensor([[1], [2], [math.inf]])]
    output, *grads = results(module, lambda m, *x: m(*x, padding, need_weights)[0], inputs)
    assert output == 1.5 and all(grad.isfinite().all() for grad in grads)
    assert grads[1][2] == 0 and grads[2][2] == 0
    with torch.no_grad():
        assert module(*inputs, padding, need_weights)[0] == 1.5


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_acts_in_training_only(need_weights):
    module, x = tx.nn.MultiheadAttention(8, 2, dropout=0.5), randn(6, 2, 8)
    for training in (True, False):
        first, second = (module.train(training)(x, x, x, None, need_weights)[0] for _ in range(2))
        assert torch.equal(first, second) != training


def test_bad_shapes_are_named():
    module, x = tx.nn.MultiheadAttention(8, 2), randn(4, 3, 8)
    with pytest.raises(RuntimeError, match=r"key_padding_mask .*\(3, 4\), got .*\(3, 3\)"):
        module(x, x, x, torch.zeros(3, 3))
    with pytest.raises(RuntimeError, match=r"attn_mask .*\(6, 4, 4\), got .*\(3, 4, 4\)"):
        module(x, x, x, attn_mask=torch.zeros(3, 4, 4))
    with pytest.raises(RuntimeError, match=r"one batch size.*\(4, 1, 8\)"):
        module(x, x[:, :1], x[:, :1])


@pytest.mark.parametrize("need_weights", [False, True])
def test_nan_in_the_values_padding_reaches_no_gradient(need_weights):
    module, (x, value) = tx.nn.MultiheadAttention(8, 2), torch.randn(2, 5, 1, 8)
    value[3:] = math.nan
    module(x, x, value, torch.arange(5)[None] >= 3, need_weights)[0].sum().backward()
    assert all(weight.grad.isfinite().all() for weight in module.parameters())
