from torch import Tensor, nn
from torch.nn.modules import module as every_module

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
