import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchx_ops.ops.pad import pad

_OP = "spatial_pyramid_pool2d"


def spatial_pyramid_pool2d(input: Tensor, levels: int, mode: str = "max") -> Tensor:
    """From (batch, channels, height, width) to (batch, channels * (4**levels - 1) / 3).

    Level l pools 2**l by 2**l equal bins, centred on the image. "mean" counts what hangs over the
    edge as 0. A bin that lies wholly outside gives 0.
    """
    check_pyramid(_OP, levels, mode)
    if input.dim() != 4 or 0 in input.shape[1:]:
        raise RuntimeError(
            f"{_OP}: input must be (batch, channels, height, width) with only the batch "
            f"allowed to be empty, got {tuple(input.shape)}"
        )
    return torch.cat([_level(input, 2**level, mode).flatten(1) for level in range(levels)], 1)


def check_pyramid(owner: str, levels: int, mode: str) -> None:
    if levels < 1 or mode not in ("max", "mean"):
        raise ValueError(
            f"{owner}: needs at least 1 level and mode 'max' or 'mean', got {levels} and {mode!r}"
        )


def _axis(size: int, bins: int) -> tuple[int, int, int]:
    """A bin's size, how many bins lie wholly before the image, and the next one's overhang."""
    window = (size + bins - 1) // bins
    margin = (window * bins - size + 1) // 2
    return window, margin // window, margin % window


def _level(x: Tensor, bins: int, mode: str) -> Tensor:
    """Pools only the bins that touch the image, and puts zeros around them."""
    (height, above, top), (width, beside, left) = (_axis(size, bins) for size in x.shape[2:])
    if top > height // 2 or left > width // 2:  # more than torch's pooling pads without a copy
        x = pad(x, (left, 0, top, 0), value=-math.inf if mode == "max" else 0)
        top = left = 0
    window = (height, width)
    if mode == "max":
        x = F.max_pool2d(x, window, padding=(top, left), ceil_mode=True)
    else:
        area = height * width
        x = F.avg_pool2d(x, window, padding=(top, left), ceil_mode=True, divisor_override=area)
    return pad(x, (beside, bins - beside - x.shape[3], above, bins - above - x.shape[2]))
