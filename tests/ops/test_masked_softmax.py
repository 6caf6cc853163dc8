import math

import pytest
import torch
from torch import randn, tensor
from torch.testing import assert_close

import torchx_ops as tx
from torchx_ops.check.accuracy import outputs_and_gradients

pytestmark = pytest.mark.kernel


def test_equals_torch(device):
    keep = torch.rand(3, 1, 40, device=device) < 0.7
    keep[..., 0] = True
    hidden = ~keep | torch.ones(30, 40, dtype=torch.bool, device=device).triu(1)
    inputs = [randn(3, 30, 40, device=device)]
    module = tx.nn.MaskedSoftmax(scale=0.5, is_causal=True)
    expected = outputs_and_gradients(
        lambda x: (x / 2).masked_fill(hidden, -math.inf).softmax(-1), inputs
    )
    assert_close(outputs_and_gradients(lambda x: module(x, keep), inputs), expected)


def test_low_scores_outweigh_a_hidden_one(device):
    scores = tensor([-20000, -20000, 0], dtype=torch.float16, device=device)
    keep = tensor([True, True, False], device=device)
    assert tx.masked_softmax(scores, keep).tolist() == [0.5, 0.5, 0]


def test_hidden_scores_may_hold_anything(device):
    scores = tensor([[0, math.nan, 0, math.inf]] * 2, device=device, requires_grad=True)
    keep = tensor([[True, False, True, False], [False] * 4], device=device)
    weights = tx.masked_softmax(scores, keep)
    assert weights.tolist() == [[0.5, 0, 0.5, 0], [0] * 4]
    torch.special.entr(weights).sum().backward()  # its slope at 0 is infinite
    assert scores.grad.tolist() == [[0] * 4] * 2


def test_visible_nan_propagates(device):
    weights = tx.masked_softmax(tensor([[0, math.nan], [0, 0]], device=device))
    assert weights[0].isnan().all() and weights[1].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("dtype", "lowest"), [(torch.float32, -85), (torch.float64, -700)])
def test_small_weights_keep_their_relative_accuracy(dtype, lowest, device):
    scores = torch.zeros(2000, 2, dtype=dtype, device=device)
    scores[:, 1] = torch.linspace(lowest, 0, 2000, dtype=dtype)
    expected = scores.double().softmax(-1).to(dtype)
    assert_close(tx.masked_softmax(scores), expected, rtol=4 * torch.finfo(dtype).eps, atol=0)
