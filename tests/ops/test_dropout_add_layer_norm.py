import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

import torchx_ops as tx
from torchx_ops.check.accuracy import outputs_and_gradients

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize(
    "used", [slice(0, 1), slice(1, 2), slice(0, 2)], ids=["norm", "sum", "both"]
)
def test_equals_torch(used, device):
    def ours(*inputs):
        return tx.dropout_add_layer_norm(*inputs, eps=0.01, return_sum=True)[used]

    def torchs(x, residual, weight, bias):
        output = F.layer_norm(x + residual, (21,), weight, bias, 0.01)
        return (output, x + residual + 0 * output)[used]

    inputs = [*randn(2, 3, 7, 21, device=device).double(), *randn(2, 21, device=device).double()]
    assert_close(outputs_and_gradients(ours, inputs), outputs_and_gradients(torchs, inputs))


def test_drops_x_and_not_the_residual(device):
    ones = torch.ones(50, 64, device=device)
    output, total = tx.dropout_add_layer_norm(ones, ones, None, None, p=0.5, return_sum=True)
    assert total.unique().tolist() == [1, 3]
    assert_close(output, F.layer_norm(total, (64,)))


@pytest.mark.parametrize("narrow", range(4))
def test_mixed_types_promote(narrow, device):
    inputs = [*randn(2, 5, 24, device=device), *randn(2, 24, device=device)]
    inputs[narrow] = inputs[narrow].bfloat16()
    actual = outputs_and_gradients(tx.dropout_add_layer_norm, inputs)
    expected = outputs_and_gradients(tx.dropout_add_layer_norm, [x.float() for x in inputs])
    expected[1 + narrow] = expected[1 + narrow].bfloat16()
    assert_close(actual, expected)


def test_same_output_without_gradients(device):
    inputs = [*randn(2, 5, 24, device=device), *randn(2, 24, device=device)]
    expected = tx.dropout_add_layer_norm(*inputs)
    with torch.no_grad():
        assert_close(tx.dropout_add_layer_norm(*inputs), expected, rtol=0, atol=0)
