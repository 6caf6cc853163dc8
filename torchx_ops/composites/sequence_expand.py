import torch
from torch import Tensor

from torchx_ops.composites.packed import checked_offsets
from torchx_ops.ops.lengths import on_device, owners

_OP = "sequence_expand"


def sequence_expand(input: Tensor, offsets: Tensor, *, tokens: int | None = None) -> Tensor:
    """From (batch, ...) to (tokens, ...): row i at every step of packed sequence i.

    `tokens` is the last offset, which is read on the host unless given. Rows past it are 0.
    """
    shape = on_device(_OP, "offsets", offsets, input.device).shape
    if input.dim() == 0 or shape != (input.shape[0] + 1,):
        raise RuntimeError(
            f"{_OP}: needs (batch, ...) input and (batch + 1,) offsets, "
            f"got {tuple(input.shape)} and {tuple(offsets.shape)}"
        )
    if tokens is None:
        tokens = int(offsets.max())
    offsets = checked_offsets(_OP, "offsets", offsets, tokens, input.device)
    table = torch.cat([input, input.new_zeros(1, *input.shape[1:])])
    return table.index_select(0, owners(offsets, tokens)[1])
