"""Random rotation and elastic distortion of (batch, channels, height, width) images.

Both only move the points at which an image is read, so together they cost one resampling.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def distort(images: Tensor, degrees: float = 0.0, shift: float = 0.0, blur: float = 4.0) -> Tensor:
    """Turns each image by up to `degrees`, and moves its pixels by a smooth random field.

    `shift` is the standard deviation of the moves, and `blur` that of the smoothing, in pixels.
    """
    angles = images.new_empty(len(images)).uniform_(-1, 1) * math.radians(degrees)
    grid = rotation_grid(images, angles)
    if shift:
        grid = grid + shift * elastic_field(images, blur)
    return F.grid_sample(images, grid, align_corners=False)


def rotation_grid(images: Tensor, angles: Tensor) -> Tensor:
    """For `grid_sample`: turns each image anticlockwise by its angle, in radians."""
    height, width = images.shape[2:]
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    # The grid spans -1 to 1 on both axes, which would shear an image that is not square.
    matrix = torch.stack([cos, -sin * height / width, zero, sin * width / height, cos, zero], 1)
    return F.affine_grid(matrix.view(-1, 2, 3), list(images.shape), align_corners=False)


def elastic_field(images: Tensor, blur: float) -> Tensor:
    """To add to a grid: smooth Gaussian moves with a standard deviation of one pixel."""
    batch, _, height, width = images.shape
    noise = images.new_empty(batch, 2, height, width).normal_()
    field = _smoothing(height, blur, images) @ noise @ _smoothing(width, blur, images).T
    return field.movedim(1, -1) * images.new_tensor([2 / width, 2 / height])


def _smoothing(size: int, blur: float, like: Tensor) -> Tensor:
    """A Gaussian blur as a matrix. Its rows have norm 1, so that noise keeps its variance."""
    positions = torch.arange(size, dtype=like.dtype, device=like.device)
    return F.normalize((-0.5 * ((positions[:, None] - positions) / blur) ** 2).exp())
