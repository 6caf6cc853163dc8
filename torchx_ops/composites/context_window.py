import torch
from torch import Tensor

from torchx_ops.composites.packed import checked_offsets
from torchx_ops.ops.lengths import check_lengths, on_device, owners

_OP = "context_window"


def context_window(
    input: Tensor,
    start: int,
    size: int,
    *,
    padding: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Joins, at each step t, the features of steps `t + start` to `t + start + size - 1`.

    The input is (batch, width, features), or (tokens, features) with `offsets`. Steps outside a
    sequence read 0, or `padding`: a row for each step before the first, then each after the last.
    """
    before, after = overhang(_OP, start, size)
    if offsets is not None and lengths is not None:
        raise ValueError(f"{_OP}: takes lengths or offsets, got both")
    if input.dim() != (3 if offsets is None else 2):
        raise RuntimeError(
            f"{_OP}: input must be (batch, width, features), or (tokens, features) with offsets, "
            f"got {tuple(input.shape)} {'without' if offsets is None else 'with'} offsets"
        )
    rows = input.flatten(0, -2)
    tokens, features = rows.shape
    if padding is None:
        padding = rows.new_zeros(before + after, features)
    elif padding.shape != (before + after, features):
        raise RuntimeError(
            f"{_OP}: padding must have shape {(before + after, features)} for start {start} and "
            f"size {size}, got {tuple(padding.shape)}"
        )
    index, first, end = _padded(input, lengths) if offsets is None else _packed(rows, offsets)

    # One gather from the tokens, the padding rows, and a zero row for steps past a length.
    table = torch.cat([rows, padding.to(rows.dtype), rows.new_zeros(1, features)])
    wanted = index + torch.arange(start, start + size, device=rows.device)
    inside = wanted.clamp(first, end)
    source = wanted.where((wanted >= first) & (wanted < end), tokens + before + wanted - inside)
    source = source.where(index < end, tokens + before + after)
    return table.index_select(0, source.flatten()).view(*input.shape[:-1], size * features)


def overhang(owner: str, start: int, size: int) -> tuple[int, int]:
    """How many steps a window can reach before a sequence, and after it."""
    if size < 1:
        raise ValueError(f"{owner}: size must be at least 1, got {size}")
    return max(0, -start), max(0, start + size - 1)


def _packed(rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's index, and those at which its sequence starts and ends, as columns."""
    offsets = checked_offsets(_OP, "offsets", offsets, rows.shape[0], rows.device)
    index, owner = owners(offsets, rows.shape[0])
    following = (owner + 1).clamp(max=offsets.shape[0] - 1)
    return index[:, None], offsets[owner, None], offsets[following, None]


def _padded(input: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The same three, in shapes that broadcast to (batch, width, 1)."""
    batch, width, _ = input.shape
    index = torch.arange(batch * width, device=input.device).view(batch, width, 1)
    first = index[:, :1]
    if lengths is None:
        return index, first, first + width
    moved = on_device(_OP, "lengths", lengths, input.device)
    if moved.shape != (batch,):
        raise RuntimeError(f"{_OP}: lengths must have shape ({batch},), got {tuple(lengths.shape)}")
    check_lengths(_OP, "lengths", lengths.flatten(), width)
    return index, first, first + moved[:, None, None]
