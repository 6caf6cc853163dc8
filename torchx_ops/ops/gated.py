from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchx_ops.ops import routing
from torchx_ops.ops.wiring import Gradients, Op, composite_gradients

# In the order of Activation in csrc/common/activation.h.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
_FUNCTIONS = tuple(ACTIVATIONS.values())


def gated(gate: Tensor, up: Tensor, activation: str | None = "silu") -> Tensor:
    """`activation(gate) * up`, for tensors of one shape and type.

    The activation is "relu", "gelu", "gelu_tanh", "silu" or None.
    """
    code = activation_code("gated", activation)
    is_small = routing.is_small(f"{activation} gate", gate)
    prefers_torch = is_small or routing.prefers_torch("gated", gate)
    if prefers_torch and gate.shape == up.shape and gate.dtype == up.dtype:
        return _composite(gate, up, code).contiguous()
    return OP(gate, up, code)


def activate(x: Tensor, activation: str | None) -> Tensor:
    code = activation_code("activate", activation)
    if routing.is_small("activation", x) or routing.prefers_torch("activation", x):
        return activation_composite(x, code)
    return OP(x, None, code)


def activation_code(op_name: str, activation: str | None) -> int:
    try:
        return _CODES[activation]
    except (KeyError, TypeError):
        raise ValueError(
            f"{op_name}: activation must be one of {tuple(_CODES)}, got {activation!r}"
        ) from None


def activation_composite(x: Tensor, code: int) -> Tensor:
    return _FUNCTIONS[code](x)


def _composite(gate: Tensor, up: Tensor | None, code: int) -> Tensor:
    activated = activation_composite(gate, code)
    return activated if up is None else activated * up


def _backward_composite(grad: Tensor, gate: Tensor, up: Tensor | None, code: int) -> Gradients:
    needed = True, up is not None
    grad_gate, grad_up = composite_gradients(_composite, [grad], (gate, up, code), needed)
    return grad_gate, gate.new_empty(0) if up is None else grad_up


def _backward(grads: Gradients, saved: Sequence[Any], needed: Sequence[bool]) -> Gradients:
    return BACKWARD(grads[0], *saved)


def _fake(gate: Tensor, up: Tensor | None, code: int) -> Tensor:
    return gate.new_empty(gate.shape)


def _backward_fake(grad: Tensor, gate: Tensor, up: Tensor | None, code: int) -> Gradients:
    return gate.new_empty(gate.shape), gate.new_empty(0 if up is None else gate.shape)


OP = Op("gated", composite=_composite, fake=_fake, backward=_backward)
BACKWARD = Op("gated_backward", composite=_backward_composite, fake=_backward_fake)
