"""The modules' own product, which these tests turn on for every size and processor."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torchx_ops as tx
from tests.ops.harness import assert_accurate, threads
from torchx_ops.check.accuracy import Case, leaves, outputs_and_gradients
from torchx_ops.ops import linear


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    monkeypatch.setattr(linear, "LEAST_WORK", 0.5)
    with mock.patch.object(linear.OP, "_dispatch", wraps=linear.OP._dispatch) as spy:
        yield spy


def case(rows, inputs, outputs, bias=True):
    shapes = [(*rows, inputs), (outputs, inputs), (outputs,)][: 2 + bias]
    terms = inputs + outputs + torch.Size(rows).numel()
    return Case("linear-", linear.linear, lambda: [randn(shape) for shape in shapes], terms)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize(
    "sizes",
    [((), 5, 3), ((1,), 700, 300), ((3, 50), 1100, 77), ((9,), 5000, 64), ((2000,), 30, 32, False)],
)
def test_accuracy(sizes, count, dtype, kernel):
    product = case(*sizes)
    inputs = product.inputs(dtype, "cpu")
    with threads(count):
        assert_accurate(product, inputs, outputs_and_gradients(product, inputs))
    assert kernel.call_count == 1


def test_derivatives_and_registration():
    product = case((2, 3), 4, 5)
    inputs = leaves(product.inputs(torch.float64, "cpu"))
    assert torch.autograd.gradcheck(product, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(product, inputs)
    torch.library.opcheck(linear.OP.overload, inputs)
    backward_args = (randn(2, 5), randn(2, 4), randn(5, 4), True, False)
    torch.library.opcheck(linear.BACKWARD.overload, backward_args)


def test_no_rows_give_zero_gradients():
    inputs = [randn(0, 4), randn(3, 4), randn(3)]
    assert_close(*(outputs_and_gradients(f, inputs) for f in (linear.linear, F.linear)))


def test_what_torch_does_differently_stays_with_it(kernel):
    x, weight = randn(4, 4), randn(4, 4)
    with torch.autocast("cpu"):
        assert linear.linear(x, weight).dtype == torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        linear.linear(x, weight)
    linear.linear(x, weight.to_sparse())
    linear.linear(x.half(), weight.half())
    torch.vmap(linear.linear, (0, None))(x, weight)
    assert counter.get_total_flops() == 128 and not kernel.called


@pytest.mark.parametrize("operands", [(randn(2, 3), randn(4, 5)), (randn(3), randn(4, 3).double())])
def test_bad_operands_are_refused(operands):
    with pytest.raises(RuntimeError, match="linear: weight must"):
        linear.linear(*operands)


def test_accelerated_layer_keeps_its_results_and_hooks(kernel):
    layer, x, seen = nn.TransformerEncoderLayer(16, 2, 32, 0.0), randn(5, 3, 16), []
    expected = outputs_and_gradients(layer, [x])
    tx.accelerate(layer).linear1.register_forward_hook(lambda *call: seen.append(call[2]))
    assert_close(outputs_and_gradients(layer, [x]), expected)
    assert kernel.call_count == 3
    assert seen[0].min() < 0  # the activation has not overwritten it
