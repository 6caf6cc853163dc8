from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchx_ops.ops.dropout_bits import draw_seed, drop
from torchx_ops.ops.dtypes import accumulator, autocast_up
from torchx_ops.ops.wiring import Gradients, Op


def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    p: float = 0.0,
    training: bool = True,
    eps: float = 1e-5,
    return_sum: bool = False,
) -> Any:
    """`layer_norm(dropout(x) + residual)` over the last axis, in the type of that sum.

    With `return_sum` it gives (output, sum), as a pre-norm block needs.
    """
    seed = draw_seed("dropout_add_layer_norm", p, x, training)
    if x.dtype != residual.dtype and x.is_floating_point() and residual.is_floating_point():
        residual = residual.to(torch.promote_types(x.dtype, residual.dtype))
    residual = autocast_up(residual)
    # An exported graph may be differentiated later, whatever the mode is now.
    keep_sum = return_sum or torch.is_grad_enabled() or torch.compiler.is_exporting()
    output, total = OP(x, residual, weight, bias, seed, 0.0 if seed is None else p, eps, keep_sum)
    return (output, total) if return_sum else output


def _normalize(total: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    # Spelled out because F.layer_norm refuses most mixes of types.
    wide = total.to(accumulator(total.dtype))
    centered = wide - wide.mean(-1, keepdim=True)
    output = centered * (centered.square().mean(-1, keepdim=True) + eps).rsqrt()
    if weight is not None:
        output = output * weight
    return (output if bias is None else output + bias).to(total.dtype)


def _composite(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    p: float,
    eps: float,
    keep_sum: bool,
) -> tuple[Tensor, Tensor]:
    total = drop(x, seed, p) + residual
    return _normalize(total, weight, bias, eps), total if keep_sum else total.new_empty(0)


def _backward_composite(
    grad_output: Tensor,
    grad_sum: Tensor | None,
    total: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    p: float,
    eps: float,
) -> tuple[Tensor, ...]:
    ones = total.new_ones(total.shape[-1], dtype=accumulator(total.dtype))
    affine = (ones if weight is None else weight.to(ones.dtype), ones)
    _, pull_back = torch.func.vjp(partial(_normalize, eps=eps), total, *affine)[:2]
    grad, grad_weight, grad_bias = pull_back(grad_output)
    if grad_sum is not None:
        grad = grad + grad_sum
    return drop(grad, seed, p) if p else grad.new_empty(0), grad, grad_weight, grad_bias


def _save(args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> Sequence[Any]:
    _, _, weight, _, seed, p, eps, _ = args
    return outputs[1], weight, seed, p, eps


def _backward(grads: Gradients, saved: Sequence[Any], needed: Sequence[bool]) -> Gradients:
    grad_output, grad_sum = grads
    total, _, _, p, _ = saved
    if grad_output is None:
        grad_output = total.new_zeros(()).expand(total.shape)
    grad_x, grad_residual, grad_weight, grad_bias = BACKWARD(grad_output, grad_sum, *saved)
    return grad_x if p else grad_residual, grad_residual, grad_weight, grad_bias


def _fake(x: Tensor, residual: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    keep_sum = options[-1]
    return residual.new_empty(x.shape), residual.new_empty(x.shape if keep_sum else 0)


def _backward_fake(
    grad_output: Tensor,
    grad_sum: Tensor | None,
    total: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    p: float,
    eps: float,
) -> tuple[Tensor, ...]:
    affine = (total.new_empty(total.shape[-1], dtype=accumulator(total.dtype)) for _ in range(2))
    return total.new_empty(total.shape if p else 0), total.new_empty(total.shape), *affine


OP = Op("dropout_add_layer_norm", composite=_composite, fake=_fake, save=_save, backward=_backward)
BACKWARD = Op("dropout_add_layer_norm_backward", composite=_backward_composite, fake=_backward_fake)
