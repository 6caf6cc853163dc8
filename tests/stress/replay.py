"""Recorded kernel calls, which hold their dropout seed and so need no global generator."""

import torch
from torch import Tensor

from tests.ops.harness import kernel_calls
from torchx_ops.check.accuracy import as_tuple
from torchx_ops.ops.wiring import OPS

WIRED = {op.overload: op for op in OPS}


def needs_grad(x):
    return isinstance(x, Tensor) and x.requires_grad


def forward_calls(case, dtype=torch.float32):
    """Each (op, arguments), where the arguments that needed gradients are leaves."""
    return [
        (WIRED[op], [x.detach().requires_grad_() if needs_grad(x) else x for x in args])
        for op, args in kernel_calls(case, case.inputs(dtype, "cpu"))
        if "backward" not in op.name()
    ]


def without_statistics(op, outputs):
    """Those are for backward alone, and may be unwritten in the padding."""
    return as_tuple(outputs)[: len(op.overload._schema.returns) - op._statistics]


def replay(op, args):
    """The outputs, and the gradients of half their squared norm."""
    outputs = without_statistics(op, op(*args))
    tracked, leaves = (list(filter(needs_grad, each)) for each in (outputs, args))
    upstream = [x.detach() for x in tracked]
    grads = (
        torch.autograd.grad(tracked, leaves, upstream, materialize_grads=True) if tracked else ()
    )
    return [x.detach() for x in (*outputs, *grads)]
