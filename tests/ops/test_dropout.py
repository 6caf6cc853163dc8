import math
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import torchx_ops as tx
from torchx_ops.check.accuracy import composites

pytestmark = pytest.mark.kernel


def assert_rate(events, p):
    """Within five standard deviations."""
    assert abs(events.double().mean() - p) < 5 * math.sqrt(p * (1 - p) / events.numel())


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.97])
def test_rate_and_gain(p, device):
    output = tx.dropout(torch.ones(500_000, device=device), p)
    assert_rate(output == 0, p)
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - p)])


def test_positions_and_calls_are_independent(device):
    first, second = (tx.dropout(torch.ones(500, 1024, device=device)) == 0 for _ in range(2))
    assert_rate(first == second, 0.5)
    for shift in (1, 2, 3, 16, 256, 1024, 2048, 1025):
        assert_rate(first.flatten()[shift:] == first.flatten()[:-shift], 0.5)
    assert_rate(first[1:, 1:] ^ first[1:, :-1] ^ first[:-1, 1:] ^ first[:-1, :-1], 0.5)


def test_attention_drops_each_weight_on_its_own(device):
    zeros = torch.zeros(2, 2, 128, 8, device=device)
    identity = torch.eye(128, device=device).expand(2, 2, -1, -1)
    weights = tx.attention(zeros, zeros, identity, dropout_p=0.25)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 128 / 0.75])
    dropped = weights == 0
    assert_rate(dropped, 0.25)
    for axis in range(4):
        assert_rate(torch.logical_and(*dropped.chunk(2, axis)), 0.25**2)


def test_manual_seed_decides_the_mask_and_ranks_differ(device):
    def mask(rank):
        torch.manual_seed(5)
        patches = {"is_initialized": lambda: True, "get_rank": lambda: rank}
        with mock.patch.multiple(torch.distributed, **patches):
            return tx.dropout(torch.ones(20_000, device=device)) == 0

    assert torch.equal(mask(0), mask(0))
    assert_rate(mask(0) == mask(1), 0.5)


def test_nothing_to_drop_returns_the_input_and_draws_nothing():
    x, state = torch.ones(3), torch.get_rng_state()
    assert tx.dropout(x, 0.0) is x and tx.dropout(x, 0.5, training=False) is x
    assert torch.equal(state, torch.get_rng_state())


def test_channels_last_is_kept(device):
    x = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    output = tx.dropout(x)
    assert output.stride() == x.stride()
    assert_close(output, (2 * x).where(output != 0, 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("p", [1e-9, 0.2, 1 / 3])
def test_every_16_bit_value_rounds_as_in_torch(dtype, p, device):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    torch.manual_seed(1)
    actual = tx.dropout(x, p)
    torch.manual_seed(1)
    with composites():
        assert_close(actual, tx.dropout(x.float(), p).to(dtype), rtol=0, atol=0, equal_nan=True)
