import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchx_ops.ops.dtypes import accumulator
from torchx_ops.ops.lengths import lengths_on_device, offsets_on_device, owners, real_positions
from torchx_ops.ops.wiring import Gradients, Op

MODES = ("max", "sum", "mean", "sqrt", "first", "last")  # in the order of Pooling in csrc
_MAX, _SUM, _MEAN, _SQRT, _FIRST, _LAST = range(len(MODES))


def sequence_pool(
    input: Tensor,
    mode: str = "mean",
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Reduces each sequence to one row, giving (batch, ...). An empty sequence gives zeros.

    The input is (batch, width, ...), with `lengths` if it is padded, or (tokens, ...) with
    (batch + 1,) `offsets`. The modes are max, sum, mean, sqrt (the sum over √length), first and
    last. The gradient of a maximum goes to the first position that has it.
    """
    op, leading = "sequence_pool", 2 if offsets is None else 1
    number = mode_number(op, mode)
    if input.dim() != leading + 1:
        if input.dim() < leading:
            wanted = "(batch, width, ...)" if offsets is None else "(tokens, ...)"
            raise RuntimeError(f"{op}: input must be {wanted}, got {tuple(input.shape)}")
        features = input.shape[leading:]
        rows = input.reshape(*input.shape[:leading], math.prod(features))
        pooled = sequence_pool(rows, mode, lengths=lengths, offsets=offsets)
        return pooled.view((pooled.shape[0], *features))
    if lengths is not None:
        lengths = lengths_on_device(op, "lengths", lengths, input)
    if offsets is not None:
        offsets = offsets_on_device(op, "offsets", offsets, input, input.shape[0])
    return OP(input, lengths, offsets, number)[0]


def mode_number(owner: str, mode: str) -> int:
    if mode not in MODES:
        raise ValueError(f"{owner}: mode must be one of {', '.join(MODES)}, got {mode!r}")
    return MODES.index(mode)


def _locate(
    sizes: Sequence[int], lengths: Tensor | None, offsets: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The lengths, and each row's sequence and position. Padding belongs to sequence `batch`."""
    if offsets is not None:
        tokens, sequences = owners(offsets.contiguous(), sizes[0])
        return offsets.diff(), sequences, tokens - offsets[sequences]
    batch, width = sizes[:2]
    lengths = torch.full((batch,), width, device=device) if lengths is None else lengths
    sequences = torch.arange(batch, device=device)[:, None]
    sequences = sequences.where(real_positions(lengths, width), batch)
    return lengths, sequences.flatten(), torch.arange(width, device=device).repeat(batch)


def _with_spare_row(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])


def _chosen(
    mode: int, winners: Tensor | None, lengths: Tensor, sequences: Tensor, positions: Tensor
) -> Tensor:
    """Whether each row, or for a maximum each element, counts towards its sequence's result."""
    real = (sequences < lengths.shape[0])[:, None]
    if mode in (_SUM, _MEAN, _SQRT):
        return real
    if winners is None or mode != _MAX:
        winners = ((lengths - 1) * (mode == _LAST))[:, None]
    return real & (positions[:, None] == _with_spare_row(winners)[sequences])


def _divided(x: Tensor, lengths: Tensor, mode: int) -> Tensor:
    counts = lengths.clamp(min=1).to(x.dtype)[:, None]
    return x / counts if mode == _MEAN else x / counts.sqrt() if mode == _SQRT else x


def _composite(
    input: Tensor, lengths: Tensor | None, offsets: Tensor | None, mode: int
) -> tuple[Tensor]:
    lengths, sequences, positions = _locate(input.shape, lengths, offsets, input.device)
    rows = input.flatten(0, -2).to(accumulator(input.dtype))
    index, shape = sequences[:, None].expand_as(rows), (lengths.shape[0] + 1, rows.shape[1])

    def reduced(values: Tensor, how: str) -> Tensor:
        return values.new_zeros(shape).scatter_reduce(0, index, values, how, include_self=False)

    winners = None
    if mode == _MAX:
        values = rows.detach()
        best = (values == reduced(values, "amax")[sequences]) | values.isnan()
        winners = reduced(positions[:, None].where(best, rows.shape[0]), "amin")[:-1]
    counted = rows.where(_chosen(mode, winners, lengths, sequences, positions), 0)
    sums = counted.new_zeros(shape).index_add(0, sequences, counted)[:-1]
    return (_divided(sums, lengths, mode).to(input.dtype),)


def _backward_composite(
    grad: Tensor,
    winners: Tensor,
    sizes: Sequence[int],
    lengths: Tensor | None,
    offsets: Tensor | None,
    mode: int,
) -> Tensor:
    lengths, sequences, positions = _locate(sizes, lengths, offsets, grad.device)
    rows = _with_spare_row(_divided(grad.to(accumulator(grad.dtype)), lengths, mode))[sequences]
    chosen = _chosen(mode, winners, lengths, sequences, positions)
    return rows.where(chosen, 0).to(grad.dtype).view(sizes)


def _fake(
    input: Tensor, lengths: Tensor | None, offsets: Tensor | None, mode: int
) -> tuple[Tensor, Tensor]:
    batch, columns = input.shape[0] if offsets is None else offsets.shape[0] - 1, input.shape[-1]
    winners = input.new_empty(batch, columns if mode == _MAX else 0, dtype=torch.int32)
    return input.new_empty(batch, columns), winners


def _backward(grads: Gradients, saved: Sequence[Any], needed: Sequence[bool]) -> Gradients:
    return (BACKWARD(grads[0], *saved),)


OP = Op(
    "sequence_pool",
    composite=_composite,
    fake=_fake,
    save=lambda args, outputs: (outputs[1], args[0].shape, *args[1:]),
    backward=_backward,
    statistics=1,
)
BACKWARD = Op(
    "sequence_pool_backward",
    composite=_backward_composite,
    fake=lambda grad, winners, sizes, *_: grad.new_empty(sizes),
)
