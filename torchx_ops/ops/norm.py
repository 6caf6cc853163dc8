"""LayerNorm and RMSNorm, alone or after dropout and a residual sum, all on one kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchx_ops.ops import routing
from torchx_ops.ops.dropout_bits import draw_seed, drop
from torchx_ops.ops.dtypes import accumulator, autocast_up
from torchx_ops.ops.torch_private import suggest_memory_format
from torchx_ops.ops.wiring import Gradients, Op

# Autocast has widened layer_norm for longer than it has rms_norm.
_AUTOCAST_WIDENS_RMS = torch.ops.aten.rms_norm.default.has_kernel_for_dispatch_key(
    torch.DispatchKey.AutocastCUDA
)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`."""
    return _over_last_axes(input, normalized_shape, weight, bias, eps, rms=False)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`."""
    output = _over_last_axes(input, normalized_shape, weight, None, eps, rms=True)
    if input.dim() > 3 and input.is_cpu and not input.is_contiguous():  # stays channels-last
        return output.contiguous(memory_format=suggest_memory_format(input))
    return output


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    *,
    rms: bool = False,
    residual: Tensor | None = None,
    p: float = 0.0,
    return_sum: bool = False,
) -> Any:
    """Normalises `dropout(x, p) + residual` over the last axis, in the type of that sum.

    With `return_sum` it gives (output, sum). An `eps` of None is that of the type it computes in.
    """
    if residual is not None and residual.dtype != x.dtype and residual.is_floating_point():
        residual = residual.to(torch.promote_types(x.dtype, residual.dtype))
    if not x.is_cpu and (_AUTOCAST_WIDENS_RMS or not rms):
        if residual is None:
            x = autocast_up(x)
        else:
            residual = autocast_up(residual)
    if eps is None:
        eps = torch.finfo(accumulator((x if residual is None else residual).dtype)).eps
    is_alone = residual is None and not p
    # On the CPU, torch's RMSNorm is not fused, and its 16-bit LayerNorm sums gradients in 16 bits.
    is_small = is_alone and not rms and x.itemsize > 2 and routing.is_small("layer norm", x)
    if (is_small or routing.prefers_torch("norm" if is_alone else "residual norm", x)) and (
        x.is_floating_point() and (residual is None or residual.shape == x.shape)
    ):
        total = F.dropout(x, p) if p else x
        total = total if residual is None else total + residual
        output = _on_torch(total, weight, bias, eps, rms)
        return (output, total) if return_sum else output
    if is_alone:
        output = OP(x, None, weight, bias, None, 0.0, eps, rms, False)[0]
        return (output, x) if return_sum else output
    seed = draw_seed("norm", p, x) if p else None
    # An exported graph may be differentiated later, whatever the mode is now.
    keep_sum = return_sum or torch.is_grad_enabled() or torch.compiler.is_exporting()
    results = OP(x, residual, weight, bias, seed, p, eps, rms, keep_sum)
    return results if return_sum else results[0]


def _on_torch(
    total: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    dtype = total.dtype
    if (weight is not None and weight.dtype != dtype) or (bias is not None and bias.dtype != dtype):
        wide = accumulator(dtype)
        weight, bias = (None if x is None else x.to(wide) for x in (weight, bias))
        return _on_torch(total.to(wide), weight, bias, eps, rms).to(dtype)
    if not rms:
        return F.layer_norm(total, total.shape[-1:], weight, bias, eps)
    output = F.rms_norm(total, total.shape[-1:], weight, eps)
    return output if bias is None else output + bias


def _over_last_axes(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    rms: bool,
) -> Any:
    op = "rms_norm" if rms else "layer_norm"
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"{op}: normalized_shape must be one or more of the last axes of "
            f"{tuple(input.shape)}, got {shape}"
        )
    if len(shape) == 1:
        return norm(input, weight, bias, eps, rms=rms)

    def flat(name: str, parameter: Tensor | None) -> Tensor | None:
        if parameter is not None and parameter.shape != shape:
            raise RuntimeError(
                f"{op}: {name} must have shape {shape}, got {tuple(parameter.shape)}"
            )
        return None if parameter is None else parameter.flatten()

    rows = input.flatten(-len(shape))
    return norm(rows, flat("weight", weight), flat("bias", bias), eps, rms=rms).view(input.shape)


def _normalize(
    total: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    # Spelled out because F.layer_norm refuses most mixes of types. csrc/norm.h explains the center.
    wide = total.to(accumulator(total.dtype))
    if not rms:
        first = wide[..., :1]
        wide = wide - (first + (wide - first).mean(-1, keepdim=True)).detach()
        wide = wide - wide.mean(-1, keepdim=True)
    output = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    if weight is not None:
        output = output * weight
    return (output if bias is None else output + bias).to(total.dtype)


def _composite(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    p: float,
    eps: float,
    rms: bool,
    keep_sum: bool,
) -> tuple[Tensor, Tensor]:
    total = drop(x, seed, p) if residual is None else drop(x, seed, p) + residual
    return _normalize(total, weight, bias, eps, rms), total if keep_sum else total.new_empty(0)


def _backward_composite(
    grad_output: Tensor,
    grad_sum: Tensor | None,
    total: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    p: float,
    eps: float,
    rms: bool,
) -> tuple[Tensor, ...]:
    ones = total.new_ones(total.shape[-1], dtype=accumulator(total.dtype))
    affine = (ones if weight is None else weight.to(ones.dtype), ones)
    _, pull_back = torch.func.vjp(partial(_normalize, eps=eps, rms=rms), total, *affine)[:2]
    grad, grad_weight, grad_bias = pull_back(grad_output)
    if grad_sum is not None:
        grad = grad + grad_sum
    return drop(grad, seed, p) if p else grad.new_empty(0), grad, grad_weight, grad_bias


def _save(args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> Sequence[Any]:
    x, residual, weight, _, seed, p, eps, rms, keep_sum = args
    return keep_sum, x if residual is None and not p else outputs[1], weight, seed, p, eps, rms


def _backward(grads: Gradients, saved: Sequence[Any], needed: Sequence[bool]) -> Gradients:
    grad_output, grad_sum = grads
    keep_sum, total, weight, seed, p, eps, rms = saved
    if grad_output is None:
        grad_output = total.new_zeros(()).expand(total.shape)
    grad_x, grad_residual, grad_weight, grad_bias = BACKWARD(
        grad_output, grad_sum if keep_sum else None, total, weight, seed, p, eps, rms
    )
    return grad_x if p else grad_residual, grad_residual, grad_weight, grad_bias


def _fake(x: Tensor, residual: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    like, keep_sum = x if residual is None else residual, options[-1]
    return like.new_empty(x.shape), like.new_empty(x.shape if keep_sum else 0)


def _backward_fake(
    grad_output: Tensor,
    grad_sum: Tensor | None,
    total: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    p: float,
    eps: float,
    rms: bool,
) -> tuple[Tensor, ...]:
    affine = (total.new_empty(total.shape[-1], dtype=accumulator(total.dtype)) for _ in range(2))
    return total.new_empty(total.shape if p else 0), total.new_empty(total.shape), *affine


OP = Op("norm", composite=_composite, fake=_fake, save=_save, backward=_backward)
BACKWARD = Op("norm_backward", composite=_backward_composite, fake=_backward_fake)
