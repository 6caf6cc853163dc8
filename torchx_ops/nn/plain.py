"""Calls submodules, or fused kernels in their place where nobody could tell the difference."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from torchx_ops.nn.dropout import Dropout
from torchx_ops.ops.dropout import dropout
from torchx_ops.ops.dropout_add_layer_norm import dropout_add_layer_norm
from torchx_ops.ops.linear import linear

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(every_module, f"_global{name}") for name in _HOOKS]


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module would run `kind.forward` and nothing else, so need not happen."""
    return (
        type(module).forward is kind.forward
        and "forward" not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not any(_GLOBAL_HOOKS)
    )


def run_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """`layer(x)`, on the faster product where that changes nothing else."""
    return linear(x, layer.weight, layer.bias) if is_plain(layer, nn.Linear) else layer(x)


def _is_dropout(module: nn.Module) -> bool:
    return is_plain(module, Dropout) or is_plain(module, nn.Dropout)


def run_dropout(module: nn.Dropout, x: Tensor) -> Tensor:
    return dropout(x, module.p, module.training) if _is_dropout(module) else module(x)


def run_add_norm(
    drop: nn.Dropout, norm: nn.LayerNorm, x: Tensor, residual: Tensor, return_sum: bool = False
) -> Any:
    if _is_dropout(drop) and is_plain(norm, nn.LayerNorm) and len(norm.normalized_shape) == 1:
        options: dict[str, Any] = {"p": drop.p, "training": drop.training, "eps": norm.eps}
        return dropout_add_layer_norm(
            x, residual, norm.weight, norm.bias, **options, return_sum=return_sum
        )
    total = residual + run_dropout(drop, x)
    return (norm(total), total) if return_sum else norm(total)
