"""Whether our kernel or torch's runs, from the call and the device, and never from a timing."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from torchx_ops.ops import library

_ROUTE = os.environ.get("TORCHX_OPS_ROUTE", "")
if _ROUTE not in ("", "ours"):
    raise ImportError(f"TORCHX_OPS_ROUTE must be 'ours' or empty, got {_ROUTE!r}")

ALWAYS, NEVER = 0, math.inf


class BreakEven(NamedTuple):
    """The sizes of call from which our kernel repays the Python around it."""

    plain: float
    recorded: float  # by autograd, whose Functions cost about 50 µs more than torch's own nodes


def _least_linear_work() -> float:
    if torch.cpu.get_capabilities().get("amx_bf16"):  # torch's libraries are at the peak there
        return NEVER
    return {"avx512": 2**18, "avx2": 2**20}.get(library.INSTRUCTION_SET, NEVER)


# In elements, or for `linear` in multiply-adds. Smaller calls go to torch, on any device.
BREAK_EVEN = {
    "linear": BreakEven(_least_linear_work(), 8 * _least_linear_work()),
    "layer norm": BreakEven(ALWAYS, 2**23),  # torch's is as fast, until huge pages pay
    "relu gate": BreakEven(ALWAYS, 2**17),
    "silu gate": BreakEven(ALWAYS, 2**15),
    "gelu gate": BreakEven(ALWAYS, 2**12),
    "gelu_tanh gate": BreakEven(ALWAYS, 2**12),
    "activation": BreakEven(ALWAYS, 2**17),
    "constant pad": BreakEven(ALWAYS, 2**20),
    "reflect pad": BreakEven(ALWAYS, 2**16),
    "replicate pad": BreakEven(ALWAYS, 2**16),
    # Those that `accelerate` swapped, which have more to check.
    "LayerNorm module": BreakEven(2**14, 2**18),
    "padding module": BreakEven(2**17, 2**17),
    "Dropout module": BreakEven(2**13, 2**13),  # equal, or checkpointing would draw another mask
}


class Route(NamedTuple):
    ours_from: float  # the size of call from which our kernel runs
    unit: str = "elements"
    fusible: bool = False  # if so, a compiled graph gets torch's ops, to fuse with their neighbours


_SCORES = "multiply-adds of scores"
# `python -m benchmarks.routes` times both sides of each row. Ops with no row always run ours.
GPU_ROUTES = {
    "dense attention, 16-bit": Route(NEVER, _SCORES),
    "dense attention, float32": Route(NEVER, _SCORES),
    "masked attention, 16-bit": Route(ALWAYS, _SCORES),
    "masked attention, float32": Route(ALWAYS, _SCORES),
    "packed attention, 16-bit": Route(NEVER, _SCORES),
    "dense recurrence, 16-bit": Route(NEVER),
    "dense recurrence, float32": Route(NEVER),
    "ragged recurrence, 16-bit": Route(ALWAYS),
    "ragged recurrence, float32": Route(ALWAYS),
    "recurrent cell": Route(NEVER, fusible=True),
    # The attention and transformer layers that `accelerate` swapped, in calls that skip no padding.
    "unpacked layer": Route(NEVER),
    "norm": Route(NEVER, fusible=True),
    "residual norm": Route(ALWAYS, fusible=True),
    "dropout": Route(NEVER, fusible=True),
    "activation": Route(NEVER, fusible=True),
    "gated": Route(ALWAYS, fusible=True),
    "masked_softmax": Route(ALWAYS, fusible=True),
    "rope": Route(ALWAYS, fusible=True),
    "cmul, real": Route(ALWAYS, fusible=True),
    "cmul, complex": Route(ALWAYS),
    "pad": Route(ALWAYS, fusible=True),
}
_forced_side = _ROUTE


@contextmanager
def forced(side: str) -> Iterator[None]:
    """Overrules both tables with "ours" or "torch", in all threads."""
    global _forced_side
    before, _forced_side = _forced_side, side
    try:
        yield
    finally:
        _forced_side = before


def describe_gpu_routes() -> list[str]:
    def sizes(route: Route) -> str:
        if route.ours_from == NEVER:
            return "no call: torch's kernel is as fast"
        return f"{route.ours_from:,} {route.unit} or more" if route.ours_from else "every call"

    return [f"{kind:<32}{sizes(route)}" for kind, route in GPU_ROUTES.items()]


def on_accelerator(x: Tensor) -> bool:
    return not (x.is_cpu or x.is_meta)


def has_kernels(x: Tensor) -> bool:
    return x.is_cpu or (x.is_cuda and library.has_kernels_for_gpu(x.device.index))


def missing_kernels(device: torch.device) -> str | None:
    """Why none of our kernels runs there, and how to get them."""
    if device.type == "cuda":
        return library.gpu_problem(device.index)
    return (
        None if device.type in ("cpu", "meta") else f"we have no kernels for {device.type} devices"
    )


def precision(dtype: torch.dtype) -> str:
    return "16-bit" if dtype.itemsize == 2 else "float32"


def prefers_torch(kind: str, x: Tensor, size: int | None = None) -> bool:
    """For a call of this kind on x's device. Its size is that of x, unless it is given."""
    if not on_accelerator(x):
        return False
    if not has_kernels(x):
        return True
    if _forced_side:
        return _forced_side == "torch"
    route = GPU_ROUTES[kind]
    if torch.compiler.is_compiling():  # a graph serves any size
        return route.fusible or route.ours_from == NEVER
    return (x.numel() if size is None else size) < route.ours_from


def is_small(kind: str, x: Tensor) -> bool:
    """Whether a call on x is under its break-even size. A graph serves any size."""
    sizes = BREAK_EVEN.get(kind)
    if sizes is None or torch.compiler.is_compiling():
        return False
    if _forced_side:
        return _forced_side == "torch"
    is_recorded = x.requires_grad and torch.is_grad_enabled()
    return x.numel() < (sizes.recorded if is_recorded else sizes.plain)


def linear_pays(x: Tensor, weight: Tensor, is_compiled: bool) -> bool:
    if not x.is_cpu:
        return False
    if _forced_side:
        return _forced_side == "ours"
    # With few rows, the cost is that of reading the weights. A graph serves any number of rows.
    work = 4 * weight.numel()
    if not is_compiled:
        work += x.numel() * weight.shape[0]
    sizes = BREAK_EVEN["linear"]
    return work >= (sizes.recorded if torch.is_grad_enabled() else sizes.plain)
