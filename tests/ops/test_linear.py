"""The modules' own product, which these tests turn on for every size and processor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import torchx_ops as tx
from tests.ops.harness import KernelCalls, assert_accurate, kernel_calls, threads
from torchx_ops.check.accuracy import Case, leaves, outputs_and_gradients
from torchx_ops.ops import linear


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setattr(linear, "LEAST_WORK", 0.5)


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
def test_accuracy(sizes, count, dtype):
    product = case(*sizes)
    inputs = product.inputs(dtype, "cpu")
    assert len(kernel_calls(product, inputs)) == 2
    with threads(count):
        assert_accurate(product, inputs, outputs_and_gradients(product, inputs))


def test_derivatives_and_registration():
    product = case((2, 3), 4, 5)
    inputs = leaves(product.inputs(torch.float64, "cpu"))
    assert torch.autograd.gradcheck(product, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(product, inputs)
    for op, args in kernel_calls(product, inputs):
        torch.library.opcheck(op, [x.detach() if torch.is_tensor(x) else x for x in args])


def test_no_rows_give_zero_gradients():
    inputs = [randn(0, 4), randn(3, 4), randn(3)]
    assert_close(*(outputs_and_gradients(f, inputs) for f in (linear.linear, F.linear)))


def test_what_torch_does_differently_stays_with_it():
    x, weight = randn(4, 4), randn(4, 4)
    with KernelCalls() as mode:
        with torch.autocast("cpu"):
            assert linear.linear(x, weight).dtype == torch.bfloat16
        linear.linear(x, weight.to_sparse())
        linear.linear(x.half(), weight.half())
        torch.vmap(linear.linear, (0, None))(x, weight)
    assert not mode.calls


@pytest.mark.parametrize("operands", [(randn(2, 3), randn(4, 5)), (randn(3), randn(4, 3).double())])
def test_bad_operands_are_refused(operands):
    with pytest.raises(RuntimeError, match="linear: weight must"):
        linear.linear(*operands)


def test_accelerated_layer_keeps_its_results_and_hooks():
    layer, x, seen = nn.TransformerEncoderLayer(16, 2, 32, 0.0), randn(5, 3, 16), []
    expected = outputs_and_gradients(layer, [x])
    tx.accelerate(layer).linear1.register_forward_hook(lambda *call: seen.append(call[2]))
    with KernelCalls() as mode:
        assert_close(outputs_and_gradients(layer, [x]), expected)
    assert [op.name() for op, _ in mode.calls].count("torchx_ops::linear") == 3
    assert seen[0].min() < 0  # the activation has not overwritten it
