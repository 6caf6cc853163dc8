"""The modules' linear layers. They stay with torch, except on AMD processors.

There its float32 and float64 products use AVX2 at most, so the one that the recurrent layers need
anyway is up to twice as fast.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from torchx_ops.ops.dtypes import any_autocast
from torchx_ops.ops.library import INSTRUCTION_SET
from torchx_ops.ops.tracing import is_observed
from torchx_ops.ops.wiring import Gradients, Op, composite_gradients


def _least_work() -> float:
    """The multiply-adds from which our product repays its dearer call."""
    if "AMD" not in torch.cpu.get_capabilities().get("cpu_name", ""):
        return math.inf
    return {"avx512": 2**20, "avx2": 2**23}.get(INSTRUCTION_SET, math.inf)


LEAST_WORK = _least_work()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if is_observed() or not _pays(x, weight, bias):
        return F.linear(x, weight, bias)
    return OP(x, weight, bias)


def _pays(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not x.is_cpu or x.is_nested or weight.ndim != 2:
        return False
    # With few rows, the cost is that of reading the weights.
    work = x.numel() * weight.shape[0] + 4 * weight.numel()
    return (
        work >= LEAST_WORK * (4 if torch.is_grad_enabled() else 1)
        and x.dtype in (torch.float32, torch.float64)
        and type(x) is Tensor
        and type(weight) in (Tensor, torch.nn.Parameter)
        and x.layout == weight.layout == torch.strided
        and weight.is_contiguous()
        and (bias is None or bias.shape == weight.shape[:1])
        and not has_torch_function_variadic(x, weight, bias)
        and not (any_autocast() or torch._C._are_functorch_transforms_active())
        and torch._C._get_fp32_precision_getter("mkldnn", "matmul") != "bf16"
    )


def _backward_composite(grad: Tensor, x: Tensor, weight: Tensor, *wanted: bool) -> Gradients:
    found = composite_gradients(F.linear, [grad], (x, weight), wanted)
    return tuple(x.new_empty(0) if each is None else each for each in found)


def _backward(grads: Gradients, saved: Sequence[Any], needed: Sequence[bool]) -> Gradients:
    (grad,) = grads
    assert grad is not None
    products = BACKWARD(grad, *saved, *needed[:2]) if any(needed[:2]) else (None, None)
    return *products, grad.sum_to_size(grad.shape[-1]) if needed[2] else None


def _backward_fake(grad: Tensor, x: Tensor, weight: Tensor, *wanted: bool) -> Gradients:
    pairs = zip((x, weight), wanted, strict=True)
    return tuple(x.new_empty(operand.shape if want else 0) for operand, want in pairs)


OP = Op(
    "linear",
    composite=F.linear,
    fake=lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]),
    save=lambda args, outputs: args[:2],
    backward=_backward,
)
BACKWARD = Op("linear_backward", composite=_backward_composite, fake=_backward_fake)
