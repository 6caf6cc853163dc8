import math
from collections.abc import Callable

import torch
from torch import Tensor, randn

Shape = tuple[int, ...]
Make = Callable[[], Tensor]


def keep(*shape: int) -> Tensor:
    return torch.rand(shape) < 0.7


def bias(*shape: int) -> Tensor:
    return randn(shape).masked_fill(torch.rand(shape) < 0.2, -math.inf)


def window(queries: int, keys: int) -> Tensor:
    """A band and a few global keys: empty, partial and full tiles."""
    distance = torch.arange(queries)[:, None] - torch.arange(keys)
    return (distance.abs() < 150) | (torch.arange(keys) < 3)


def padding(keys: int, *spans: tuple[int, int]) -> Tensor:
    """A key-padding mask that shows [start, stop) of each row."""
    positions = torch.arange(keys)
    return torch.stack([(positions >= a) & (positions < b) for a, b in spans])[:, None, None]
