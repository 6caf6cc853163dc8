import math
from itertools import accumulate

import pytest
import torch
from torch import randn, tensor
from torch.testing import assert_close

import torchx_ops as tx
from torchx_ops.check.accuracy import composites, outputs_and_gradients
from torchx_ops.ops.sequence_pool import MODES

pytestmark = pytest.mark.kernel
every_mode = pytest.mark.parametrize("mode", MODES)
FORMULAS = {
    "max": lambda rows: rows.max(0).values,
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
    "sqrt": lambda rows: rows.sum(0) / math.sqrt(len(rows)),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


def one_by_one(mode, sequences):
    return torch.stack([FORMULAS[mode](rows) if len(rows) else rows.sum(0) for rows in sequences])


@every_mode
def test_formula_and_nan_in_the_padding(mode, device):
    lengths = [5, 0, 37, 1]
    x = randn(4, 37, 3, 7, device=device)
    for row, length in zip(x, lengths, strict=True):
        row[length:] = math.nan
    expected = outputs_and_gradients(
        lambda x: one_by_one(mode, [row[:n] for row, n in zip(x, lengths, strict=True)]), [x]
    )
    module = tx.nn.SequencePool(mode)
    assert_close(outputs_and_gradients(lambda x: module(x, tensor(lengths)), [x]), expected)
    assert_close(module(x[2:3]), expected[0][2:3])


@every_mode
def test_nested_sequences_pool_twice(mode, device):
    words, sentences = [3, 1, 4, 2, 6], [2, 3]
    word_offsets, sentence_offsets = (tensor([0, *accumulate(x)]) for x in (words, sentences))
    x = randn(sum(words), 10, device=device)
    inner = tx.sequence_pool(x, mode, offsets=word_offsets)
    assert_close(inner, one_by_one(mode, x.split(words)))
    outer = tx.sequence_pool(inner, mode, offsets=sentence_offsets)
    assert_close(outer, one_by_one(mode, inner.split(sentences)))
    whole = tx.sequence_pool(x, mode, offsets=word_offsets[sentence_offsets])
    assert_close(whole, one_by_one(mode, x.split([4, 12])))


@pytest.mark.parametrize("time_last", [False, True])
def test_first_maximum_or_first_nan_takes_the_gradient(time_last, device):
    x = torch.zeros(1, 70, 4, device=device)
    x[0, [9, 20, 50], 0] = 2
    x[0, [3, 31, 45, 60], 1] = tensor([7, math.nan, math.nan, 9], device=device)
    x[0, :, 2] = -math.inf
    x = x.mT.contiguous().mT if time_last else x

    def results():
        leaf = x.detach().requires_grad_()
        pooled = tx.sequence_pool(leaf, "max")
        return pooled, torch.autograd.grad(pooled.sum(), leaf)[0]

    pooled, grad = results()
    assert_close(pooled.cpu(), tensor([[2, math.nan, -math.inf, 0]]), equal_nan=True)
    assert grad[0].T.nonzero().tolist() == [[0, 9], [1, 31], [2, 0], [3, 0]]
    with composites():
        assert_close(results(), (pooled, grad), equal_nan=True)


@pytest.mark.large
def test_long_sums_do_not_drift(device):
    x = torch.full((1, 1, 40), 0.1, device=device).expand(1, 10**6, 40)
    assert_close(tx.sequence_pool(x), x[:, 0], rtol=1000 * 2**-23, atol=0)


def test_half_precision_sums_do_not_stall_or_overflow(device):
    x = torch.full((1, 3000, 2), 100.0, dtype=torch.float16, device=device)
    assert tx.sequence_pool(x, "mean").tolist() == [[100, 100]]
