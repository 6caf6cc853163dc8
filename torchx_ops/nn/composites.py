"""Modules for the composites that have parameters, or that fit in `nn.Sequential`."""

from typing import Any

import torch
from torch import Tensor, nn

from torchx_ops.composites.context_window import context_window, overhang
from torchx_ops.composites.maxout import maxout
from torchx_ops.composites.selective_linear import selective_linear
from torchx_ops.composites.spatial_pyramid_pool2d import check_pyramid, spatial_pyramid_pool2d


class ContextWindow(nn.Module):
    """`torchx_ops.context_window` as a module. Learned padding starts as zeros."""

    def __init__(
        self,
        features: int,
        start: int,
        size: int,
        *,
        learned_padding: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.features, self.start, self.size = features, start, size
        rows = sum(overhang("ContextWindow", start, size))
        zeros = torch.zeros(rows, features, device=device, dtype=dtype)
        self.padding: nn.Parameter | None
        self.register_parameter("padding", nn.Parameter(zeros) if learned_padding else None)

    def reset_parameters(self) -> None:
        if self.padding is not None:
            nn.init.zeros_(self.padding)

    def forward(
        self, input: Tensor, *, lengths: Tensor | None = None, offsets: Tensor | None = None
    ) -> Tensor:
        if input.shape[-1:] != (self.features,):
            raise RuntimeError(
                f"ContextWindow: input must be (..., {self.features}), got {tuple(input.shape)}"
            )
        return context_window(
            input, self.start, self.size, padding=self.padding, lengths=lengths, offsets=offsets
        )

    def extra_repr(self) -> str:
        learned = ", learned_padding=True" * (self.padding is not None)
        return f"{self.features}, start={self.start}, size={self.size}{learned}"


class SelectiveLinear(nn.Linear):
    """`torch.nn.Linear`, which given `ids` computes only those outputs of each row."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        ignore_index: int = -100,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, ids: Tensor | None = None) -> Tensor:
        if ids is None:
            return super().forward(input)
        return selective_linear(input, ids, self.weight, self.bias, ignore_index=self.ignore_index)


class Maxout(nn.Module):
    """`torchx_ops.maxout` as a module."""

    def __init__(self, pieces: int, dim: int = 1) -> None:
        super().__init__()
        self.pieces, self.dim = pieces, dim

    def forward(self, input: Tensor) -> Tensor:
        return maxout(input, self.pieces, self.dim)

    def extra_repr(self) -> str:
        return f"{self.pieces}, dim={self.dim}"


class SpatialPyramidPool2d(nn.Module):
    """`torchx_ops.spatial_pyramid_pool2d` as a module."""

    def __init__(self, levels: int, mode: str = "max") -> None:
        super().__init__()
        check_pyramid("SpatialPyramidPool2d", levels, mode)
        self.levels, self.mode = levels, mode

    def forward(self, input: Tensor) -> Tensor:
        return spatial_pyramid_pool2d(input, self.levels, self.mode)

    def extra_repr(self) -> str:
        return f"{self.levels}, mode={self.mode!r}"
