"""Runs a call on the kernels or on the composites, and holds results to the one accuracy rule."""

import math
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchx_ops.ops.dtypes import accumulator
from torchx_ops.ops.wiring import Op

FLOAT_TYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@dataclass(frozen=True)
class Case:
    """One call of a public function. `make()` gives its tensors; float ones get gradients."""

    name: str
    function: Callable
    make: Callable
    terms: int  # in the longest sum behind any result
    small: bool = False  # cheap enough for gradcheck and the compiler

    def inputs(self, dtype, device):
        torch.manual_seed(1)
        return [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in self.make()]

    def __call__(self, *inputs):
        torch.manual_seed(2)
        return self.function(*inputs)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def leaves(inputs):
    return [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]


def upstream(output):
    """Fixed gradients of at most 1 that every float type holds exactly."""
    generator = torch.Generator().manual_seed(3)
    return (torch.randint(-64, 65, output.shape, generator=generator) / 64).to(output)


def outputs_and_gradients(function, inputs, layout=lambda x: x):
    inputs = leaves(inputs)
    outputs = as_tuple(function(*inputs))
    wanted = [x for x in inputs if x.requires_grad]
    grads = torch.autograd.grad(outputs, wanted, [layout(upstream(out)) for out in outputs])
    return [x.detach() for x in (*outputs, *grads)]


class KernelCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torchx_ops":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def kernel_calls(case, inputs):
    with KernelCalls() as mode:
        outputs_and_gradients(case, inputs)
    return mode.calls


@contextmanager
def composites():
    with mock.patch.object(Op, "__call__", lambda op, *args: op.composite(*args)):
        yield


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def largest(x):
    return x.abs().max().item() if x.numel() else 0.0


def assert_accurate(case, inputs, results):
    """At most twice plain PyTorch's error, with a floor of √n ulp of the largest result."""
    with composites():
        plain = outputs_and_gradients(case, inputs)
        exact = outputs_and_gradients(
            case, [x.double() if x.is_floating_point() else x for x in inputs]
        )
    size = max(map(largest, exact))
    for index, (ours, theirs, truth) in enumerate(zip(results, plain, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        # Sums run in at least float32, so only that type's ulp is multiplied by √n.
        summing = math.sqrt(case.terms) * torch.finfo(accumulator(ours.dtype)).eps
        floor = max(summing, torch.finfo(ours.dtype).eps) * size
        allowed = max(2 * largest(theirs - truth), floor)
        error = largest(ours - truth)
        assert error <= allowed, f"{case.name}: result {index} is off by {error}, over {allowed}"


def check(case, dtype, device):
    inputs = case.inputs(dtype, device)
    assert_accurate(case, inputs, outputs_and_gradients(case, inputs))
