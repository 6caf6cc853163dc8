from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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
    fill = None if value is None or code != _CONSTANT else input.new_full((), value)
    if not _is_channels_last(input) or len(pad) % 2 or len(pad) > 2 * input.dim():
        return OP(input, pad, code, fill)
    *spatial, channels_before, channels_after, first, last = (
        *pad,
        *[0] * (2 * input.dim() - len(pad)),
    )
    widths = (channels_before, channels_after, *spatial, first, last)
    return OP(input.movedim(1, -1), widths, code, fill).movedim(-1, 1)


def mode_code(owner: str, mode: str, value: complex | None) -> int:
    if mode not in _MODES:
        raise ValueError(f"{owner}: mode must be one of {', '.join(_MODES)}, got {mode!r}")
    if mode != "constant" and value:
        raise ValueError(f"{owner}: only constant padding takes a value, got {value} with {mode!r}")
    return _MODES[mode]


def _is_channels_last(x: Tensor) -> bool:
    return x.dim() in (4, 5) and 0 < x.stride(1) < x.stride(-1) <= x.stride(-2)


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
    x = x.clone()
    for i in range(len(pad) // 2):
        axis = x.dim() - 1 - i
        sources = _sources(x.shape[axis], pad[2 * i], pad[2 * i + 1], mode, x.device)
        if mode == _CONSTANT:
            x = torch.cat([x, fill.expand(*x.shape[:axis], 1, *x.shape[axis + 1 :])], axis)
        x = x.index_select(axis, sources)
    return x


def _backward_composite(grad: Tensor, pad: Sequence[int], mode: int) -> Tensor | None:
    x = _backward_fake(grad, pad, mode).zero_()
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


def _fake(x: Tensor, pad: Sequence[int], *_: Any) -> Tensor:
    shape = list(x.shape)
    for i, width in enumerate(pad):
        shape[-1 - i // 2] += width
    return x.new_empty(shape)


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
