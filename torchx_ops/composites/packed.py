"""Sequences packed end to end as (tokens, ...), with (batch + 1,) offsets."""

import torch
from torch import Tensor

from torchx_ops.ops.lengths import check_offsets, on_device


def checked_offsets(
    op: str, name: str, offsets: Tensor, tokens: int, device: torch.device
) -> Tensor:
    """As int64 on the device. Their values are checked before they leave the host."""
    moved = on_device(op, name, offsets, device)
    if moved.dim() != 1 or moved.shape[0] == 0:
        raise RuntimeError(f"{op}: {name} must have shape (batch + 1,), got {tuple(offsets.shape)}")
    # A lone offset has no step in which to be found wrong.
    values = offsets.flatten() if moved.shape[0] > 1 else offsets.flatten().expand(2)
    check_offsets(op, name, values, tokens)
    return moved.contiguous()
