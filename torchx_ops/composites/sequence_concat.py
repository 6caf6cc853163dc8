import torch
from torch import Tensor

from torchx_ops.composites.packed import checked_offsets
from torchx_ops.ops.lengths import owners

_OP = "sequence_concat"


def sequence_concat(
    a: Tensor, a_offsets: Tensor, b: Tensor, b_offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Packed (tokens, offsets), in which sequence i is that of `a` followed by that of `b`.

    Rows past the last offset of either stay past the last offset of the result.
    """
    if 0 in (a.dim(), b.dim()) or a.shape[1:] != b.shape[1:] or a.dtype != b.dtype:
        raise RuntimeError(
            f"{_OP}: a and b must be (tokens, ...) with the same other axes and type, got "
            f"{tuple(a.shape)} of {a.dtype} and {tuple(b.shape)} of {b.dtype}"
        )
    a_offsets = checked_offsets(_OP, "a_offsets", a_offsets, a.shape[0], a.device)
    b_offsets = checked_offsets(_OP, "b_offsets", b_offsets, b.shape[0], a.device)
    if a_offsets.shape != b_offsets.shape:
        raise RuntimeError(
            f"{_OP}: a and b must hold as many sequences, "
            f"got {len(a_offsets) - 1} and {len(b_offsets) - 1}"
        )
    # Each token moves on by the number of the other's tokens that come before it.
    a_index, a_owner = owners(a_offsets, a.shape[0])
    b_index, b_owner = owners(b_offsets, b.shape[0])
    a_ends = torch.cat([a_offsets[1:], a_offsets.new_full((1,), a.shape[0])])
    joined = a.new_empty(a.shape[0] + b.shape[0], *a.shape[1:])
    joined[a_index + b_offsets[a_owner]] = a
    joined[b_index + a_ends[b_owner]] = b
    return joined, a_offsets + b_offsets
