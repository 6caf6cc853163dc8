"""An LSTM over grids, in which each cell follows a neighbour on each axis.

The cells of an anti-diagonal depend only on the one before, so a batch of grids takes
rows + columns - 1 steps.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from examples.recurrent_cells import Activation


def lstm2d(
    x: Tensor,
    weight: Tensor,
    peephole: Tensor,
    sizes: Tensor | None = None,
    forward: tuple[bool, bool] = (True, True),
    candidate: Activation = torch.tanh,
    gate: Activation = torch.sigmoid,
    output: Activation = torch.tanh,
) -> Tensor:
    """From projected and biased (batch, rows, columns, 5 * hidden) input to the hidden states.

    x and the (hidden, 5 * hidden) weight are ordered g, i, f0, f1, o, and the (4, hidden) peepholes
    i, f0, f1, o. `sizes` holds each grid's (rows, columns); cells outside them give 0. `forward`
    gives the direction on each axis. The two forget gates may sum to over 1, so c can grow fast.
    """
    batch, rows, columns, _ = x.shape
    row = torch.arange(rows, device=x.device)[:, None]
    column = torch.arange(columns, device=x.device)
    whole = torch.tensor([rows, columns], device=x.device)
    sizes = whole.expand(batch, 2) if sizes is None else sizes.to(x.device)
    if sizes.shape != (batch, 2) or ((sizes < 0) | (sizes > whole)).any():
        raise ValueError(
            f"lstm2d: sizes must be {batch} pairs within {(rows, columns)}, got {sizes.tolist()}"
        )
    real = ((row < sizes[:, 0, None, None]) & (column < sizes[:, 1, None, None]))[..., None]

    # Order the cells by diagonal and then by row, both as seen from the starting corner.
    row, column = row if forward[0] else row.flip(0), column if forward[1] else column.flip(0)
    order = ((row + column) * rows + row).flatten().argsort()
    counts = [min(d + 1, rows, columns, rows + columns - 1 - d) for d in range(rows + columns - 1)]
    inputs, masks = (t.flatten(1, 2)[:, order].split(counts, 1) for t in (x.where(real, 0), real))

    h = c = x.new_zeros(batch, 0, len(weight))
    outputs = []
    for diagonal, (step, alive) in enumerate(zip(inputs, masks, strict=True)):
        skip = int(diagonal >= columns)  # past the corner, each diagonal starts one row later
        (h0, h1), (c0, c1) = (_neighbours(t, skip, step.shape[1]) for t in (h, c))
        g, i, f0, f1, o = (step + (h0 + h1) @ weight).chunk(5, -1)
        c = (
            gate(i + peephole[0] * (c0 + c1)) * candidate(g)
            + gate(f0 + peephole[1] * c0) * c0
            + gate(f1 + peephole[2] * c1) * c1
        ).where(alive, 0)
        h = (gate(o + peephole[3] * c) * output(c)).where(alive, 0)
        outputs.append(h)
    return torch.cat(outputs, 1)[:, order.argsort()].unflatten(1, (rows, columns))


def _neighbours(previous: Tensor, skip: int, count: int) -> tuple[Tensor, Tensor]:
    """From the previous diagonal: the states a row back and a column back, or 0 off the grid."""
    padded = F.pad(previous, (0, 0, 1, 1))
    return padded.narrow(1, skip, count), padded.narrow(1, skip + 1, count)
