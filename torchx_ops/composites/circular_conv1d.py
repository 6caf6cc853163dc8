import torch.nn.functional as F
from torch import Tensor

from torchx_ops.ops.pad import pad


def circular_conv1d(input: Tensor, kernel: Tensor) -> Tensor:
    """`y[i] = sum(kernel[j] * input[(i + j - taps // 2) % width])`, with a kernel for each row.

    The input is (..., width), and the kernel is (..., taps) with an odd number of taps.
    """
    if (
        0 in (input.dim(), kernel.dim())
        or input.shape[:-1] != kernel.shape[:-1]
        or kernel.shape[-1] % 2 == 0
    ):
        raise RuntimeError(
            "circular_conv1d: needs (..., width) input and a (..., taps) kernel with the same "
            f"leading axes and odd taps, got {tuple(input.shape)} and {tuple(kernel.shape)}"
        )
    if input.numel() == 0:  # a convolution needs a group
        return input * kernel[..., :1]
    width, taps = input.shape[-1], kernel.shape[-1]
    wrapped = pad(input.reshape(1, -1, width), (taps // 2, taps // 2), "circular")
    return F.conv1d(wrapped, kernel.reshape(-1, 1, taps), groups=wrapped.shape[1]).view(input.shape)
