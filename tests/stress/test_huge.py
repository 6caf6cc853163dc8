"""Tensors of over 2³¹ real elements, checked at both ends and on each side of element 2³¹."""

import os

import pytest
import torch
from torch.testing import assert_close

import torchx_ops as tx
from torchx_ops.ops.dropout_bits import draw_seed, drop

MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(MEMORY < 14 * 2**30, reason="holds 9 GB at once"),
]
WIDTH = 1024
ROWS = 2**31 // WIDTH + 5
PROBES = torch.tensor([0, ROWS - 6, ROWS - 5, ROWS - 1])


def huge(dtype):
    """Ones, apart from the probed rows, so that an index that wraps around reads other values."""
    x = torch.ones(ROWS, WIDTH, dtype=dtype)
    x[PROBES] = torch.randint(2, 10, (len(PROBES), WIDTH)).to(dtype)
    return x


def next_seed(like):
    with torch.random.fork_rng([]):
        return draw_seed("test", 0.5, like)


def check_dropout():
    x = huge(torch.bfloat16)
    expected = drop(x[PROBES], next_seed(x), 0.5, PROBES)
    assert tx.dropout(x, 0.5)[PROBES].equal(expected)


def check_pad():
    x = huge(torch.uint8)
    expected = tx.pad(x[PROBES], (2, 1), "reflect")
    assert tx.pad(x, (2, 1, 1, 0), "reflect")[PROBES + 1].equal(expected)
    flat = x.view(-1)
    tail = tx.pad(flat, (3, 40), "symmetric")[-80:]
    assert tail.equal(torch.cat([flat[-40:], flat[-40:].flip(0)]))


def check_pad_backward():
    grad = huge(torch.bfloat16)
    backward = torch.ops.torchx_ops.pad_backward
    assert backward(grad, (2, 1), 1)[PROBES].equal(backward(grad[PROBES], (2, 1), 1))


def check_histogram():
    x = huge(torch.uint8)
    x[-1, -1] = 11
    expected = x[PROBES].flatten().bincount()[1:]
    expected[0] = x.numel() - expected.sum()
    assert expected[0] > 2**31
    assert tx.histogram(x, 11).hist.equal(expected)
    by_row = tx.histogram(x[PROBES], 11, range=(1, 11), dim=1).hist
    assert tx.histogram(x, 11, dim=1).hist[PROBES].equal(by_row)


def check_cmul():
    x, i = huge(torch.bfloat16), torch.tensor([0, 1], dtype=torch.bfloat16)
    assert tx.cmul(x.view(-1), i).view_as(x)[PROBES].equal(tx.cmul(x[PROBES], i))


def check_masked_softmax():
    x, mask = huge(torch.bfloat16), torch.rand(WIDTH) < 0.7
    assert tx.masked_softmax(x, mask)[PROBES].equal(tx.masked_softmax(x[PROBES], mask))
    backward = torch.ops.torchx_ops.masked_softmax_backward
    assert backward(x, x, 1.0)[PROBES].equal(backward(x[PROBES], x[PROBES], 1.0))


@torch.no_grad()
def check_dropout_add_layer_norm():
    x = huge(torch.bfloat16)
    dropped = drop(x[PROBES], next_seed(x), 0.5, PROBES)
    actual = tx.dropout_add_layer_norm(x, x, None, None, p=0.5)[PROBES]
    assert_close(actual, tx.dropout_add_layer_norm(dropped, x[PROBES], None, None), rtol=0, atol=0)


def test_over_two_billion_elements():
    """One test, so that parallel test processes never hold two such tensors at once."""
    check_dropout()
    check_pad()
    check_pad_backward()
    check_histogram()
    check_cmul()
    check_masked_softmax()
    check_dropout_add_layer_norm()
