import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchx_ops.ops import routing
from torchx_ops.ops.dtypes import any_autocast
from torchx_ops.ops.wiring import Gradients, Op, composite_gradients

# The values of PadMode in csrc/common/pad_axis.h.
_CONSTANT, _REFLECT, _REPLICATE, _CIRCULAR, _SYMMETRIC = range(5)
_MODES = {
    "constant": _CONSTANT,
    "reflect": _REFLECT,
    "replicate": _REPLICATE,
    "circular": _CIRCULAR,
    "symmetric": _SYMMETRIC,
}


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: complex | None = None
) -> Tensor:
    """`torch.nn.functional.pad` for any rank, width and type, with a "symmetric" mode too.

    Widths are (before, after) for the last axis, then for the one before it, and so on. A negative
    width crops.
    """
    code = mode_code("pad", mode, value)
    prefers_torch = routing.is_small(f"{mode} pad", input) or routing.prefers_torch("pad", input)
    if prefers_torch and is_as_in_torch(input, pad, mode):
        # On a GPU, torch sums the gradients of these two with atomics.
        is_repeatable = code not in (_REFLECT, _REPLICATE)
        if is_repeatable or not torch.are_deterministic_algorithms_enabled():
            return F.pad(input, pad, mode, value)  # type: ignore[arg-type]
    if value is None or code != _CONSTANT or _is_plain_zero(value):
        return OP(input, pad, code, None)
    return OP(input, pad, code, input.new_full((), value))


def is_as_in_torch(x: Tensor, pad: Sequence[int], mode: str) -> bool:
    """Elsewhere, torch's strides, types and errors differ from one mode to the next."""
    axes = len(pad) // 2
    return (
        mode != "symmetric"
        and 0 < axes <= x.dim()
        and x.is_contiguous()
        and x.is_floating_point()
        and not any_autocast()
        and (mode == "constant" or (axes <= 3 and x.dim() - axes in (1, 2) and min(pad) >= 0))
        and max(map(abs, pad)) < min(x.shape[-axes:])
    )


def mode_code(owner: str, mode: str, value: complex | None) -> int:
    if mode not in _MODES:
        raise ValueError(f"{owner}: mode must be one of {', '.join(_MODES)}, got {mode!r}")
    if mode != "constant" and value:
        raise ValueError(f"{owner}: only constant padding takes a value, got {value} with {mode!r}")
    return _MODES[mode]


def _is_plain_zero(value: complex) -> bool:
    return isinstance(value, int | float) and value == 0 and math.copysign(1, value) > 0


def _memory_format(x: Tensor) -> torch.memory_format:
    """Order in csrc/pad.cpp."""
    if x.dim() in (4, 5) and 0 < x.stride(1) < x.stride(-1) <= x.stride(-2):
        return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def _sources(size: int, before: int, after: int, mode: int, device: torch.device) -> Tensor:
    """For each padded position, the plain one that it repeats, or `size` for the constant."""
    k = torch.arange(-before, size + after, device=device)
    if mode == _CONSTANT:
        return k.where((k >= 0) & (k < size), size)
    if mode == _CIRCULAR:
        start, end = max(-before, 0), size + min(after, 0)
        return (k - start) % (end - start) + start
    if mode == _REPLICATE or size == 1:
        return k.clamp(0, size - 1)
    phase = k % (2 * size - 2 * (mode == _REFLECT))
    return phase.where(phase < size, 2 * size - 1 - (mode == _REFLECT) - phase)


def _composite(x: Tensor, pad: Sequence[int], mode: int, value: Tensor | None) -> Tensor:
    fill = x.new_zeros(()) if value is None else value
    if 0 in (shape := _padded_shape(x, pad)):
        return x.flatten()[:0].reshape(shape).clone()
    memory_format, x = _memory_format(x), x.clone()
    for i in range(len(pad) // 2):
        axis = x.dim() - 1 - i
        sources = _sources(x.shape[axis], pad[2 * i], pad[2 * i + 1], mode, x.device)
        if mode == _CONSTANT:
            x = torch.cat([x, fill.expand(*x.shape[:axis], 1, *x.shape[axis + 1 :])], axis)
        x = x.index_select(axis, sources)
    return (
        x
        if memory_format == torch.contiguous_format
        else x.movedim(1, -1).contiguous().movedim(-1, 1)
    )


def _backward_composite(grad: Tensor, pad: Sequence[int], mode: int) -> Tensor | None:
    x = grad.new_zeros(_padded_shape(grad, [-width for width in pad]))
    return composite_gradients(_composite, [grad], (x, pad, mode, None), [True])[0]


def _backward(grads: Gradients, saved: Sequence[Any], needed: Sequence[bool]) -> Gradients:
    (grad,), (pad, mode) = grads, saved
    assert grad is not None
    if mode == _CONSTANT:
        return (OP(grad, [-width for width in pad], mode, None),)
    if grad.is_complex():
        return (
            torch.view_as_complex(
                BACKWARD(torch.view_as_real(grad.resolve_conj()), (0, 0, *pad), mode)
            ),
        )
    return (BACKWARD(grad, pad, mode),)


def _padded_shape(x: Tensor, pad: Sequence[int]) -> list[int]:
    shape = list(x.shape)
    for i, width in enumerate(pad):
        shape[-1 - i // 2] += width
    return shape


def _fake(x: Tensor, pad: Sequence[int], *_: Any) -> Tensor:
    shape = _padded_shape(x, pad)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_memory_format(x))


def _backward_fake(grad: Tensor, pad: Sequence[int], mode: int) -> Tensor:
    return _fake(grad, [-width for width in pad])


OP: Op = Op(
    "pad",
    composite=_composite,
    fake=_fake,
    save=lambda args, outputs: (tuple(args[1]), args[2]),
    backward=_backward,
)
BACKWARD = Op("pad_backward", composite=_backward_composite, fake=_backward_fake)
