import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchx_ops.ops.dtypes import accumulator
from torchx_ops.ops.wiring import Gradients, Op

OUTSIDE = 3  # Bins::kOutside: below the range, above it, and NaN


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Tensor


def histogram(
    input: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
    dim: int | Sequence[int] | None = None,
    right: bool = False,
) -> Histogram:
    """`torch.histogram` with exact int64 counts, for every real type, on the CPU and CUDA.

    `bins` is a count or a tensor of edges. `dim` names the axes that are counted together, which
    gives one histogram for each index of the others. Bins hold their left edge and the last holds
    both; with `right`, they hold their right edge and the first holds both.
    """
    hist, edges = tally(input, bins, range, weight, dim, right, False)
    return Histogram(as_density(hist, edges) if density else hist, edges)


def tally(
    input: Tensor,
    bins: int | Tensor,
    range: Sequence[float] | None,
    weight: Tensor | None,
    dim: int | Sequence[int] | None,
    right: bool,
    outside: bool,
) -> tuple[Tensor, Tensor]:
    """With `outside`, the histogram has OUTSIDE more columns."""
    if input.requires_grad:
        input = input.detach()
    if input.element_size() == 1 and input.is_floating_point():
        input = input.float()
    axes = input.dim()
    if dim is not None:
        input, weight, axes = _counted_axes_last(input, weight, dim)
    if isinstance(bins, Tensor):
        if range is not None:
            raise ValueError("histogram: takes edges or a range, got both")
        edges = _edges_beside(input, bins.detach())
        return OP(input, weight, edges, 0, None, None, axes, right, outside)[0], edges
    if not isinstance(bins, int | torch.SymInt):
        if not hasattr(bins, "__index__") or getattr(bins, "ndim", 0):
            raise TypeError(
                f"histogram: bins must be a count or a tensor of edges, got {type(bins).__name__}"
            )
        bins = operator.index(bins)
    if range is not None and (len(range) != 2 or range[0] is None or range[1] is None):
        raise ValueError(f"histogram: the range must be (low, high), got {range}")
    low, high = (None, None) if range is None else range
    return OP(input, weight, None, min(bins, 2**62), low, high, axes, right, outside)


def as_density(hist: Tensor, edges: Tensor) -> Tensor:
    """Scaled so that each histogram's integral is 1."""
    dtype = hist.dtype if hist.is_floating_point() else float_type(edges.dtype)
    wide = torch.float32 if hist.is_mps else torch.float64
    exact = edges.dtype in (torch.int64, torch.uint64) and not hist.is_mps
    # Differences wrap around, and so are right as unsigned numbers.
    widths = (
        edges.view(torch.int64).diff().view(torch.uint64).to(wide)
        if exact
        else edges.to(wide).diff()
    )
    return (hist.to(wide) / widths / hist.sum(-1, keepdim=True, dtype=wide)).to(dtype)


def _counted_axes_last(
    input: Tensor, weight: Tensor | None, dim: int | Sequence[int]
) -> tuple[Tensor, Tensor | None, int]:
    dims, rank = tuple(dim) if isinstance(dim, Iterable) else (dim,), input.dim()
    if not all(-rank <= d < rank for d in dims) or len({d % rank for d in dims}) < len(dims):
        raise ValueError(
            f"histogram: dim must name distinct axes of shape {tuple(input.shape)}, got {dim}"
        )
    if weight is not None and weight.shape != input.shape:
        raise RuntimeError(
            f"histogram: weight must have shape {tuple(input.shape)}, got {tuple(weight.shape)}"
        )
    last = tuple(range(-len(dims), 0))
    return (
        input.movedim(dims, last),
        None if weight is None else weight.movedim(dims, last),
        len(dims),
    )


def _edges_beside(input: Tensor, edges: Tensor) -> Tensor:
    if edges.is_cpu and not input.is_cpu:
        if not torch.compiler.is_compiling():
            check_edges(
                edges
            )  # the last place where bad ones can raise and leave the device usable
        return edges.to(input.device, non_blocking=not edges.is_pinned())
    return edges


def check_edges(edges: Tensor) -> None:
    OP(edges.new_empty(0), None, edges, 0, None, None, 1, False, False)


def float_type(dtype: torch.dtype) -> torch.dtype:
    """The type of even edges for such input, and of sums of such weights."""
    return accumulator(dtype) if dtype.is_floating_point else torch.float64


def _even_edges(
    input: Tensor, bins: int, low: float | None, high: float | None, right: bool
) -> Tensor:
    """On the host, since not every device has float64."""
    if low is None or high is None:
        low, high = (float(x) for x in input.aminmax()) if input.numel() else (0.0, 1.0)
    if not -math.inf < low <= high < math.inf:
        raise RuntimeError(f"histogram: needs a finite range with low <= high, got ({low}, {high})")
    if low == high and not right:
        low, high = low - 0.5, high + 0.5
    edges = low + torch.arange(bins + 1, dtype=torch.float64, device="cpu") * ((high - low) / bins)
    edges[-1] = high
    return edges.clamp(max=high).to(float_type(input.dtype)).to(input.device)


def _slots(input: Tensor, edges: Tensor, axes: int, right: bool) -> Tensor:
    """The slot of each value, with the counted axes flattened into one."""
    floating = input.is_floating_point() or edges.is_floating_point()
    key = torch.int64 if not floating else torch.float32 if input.is_mps else torch.float64
    kept = input.dim() - axes
    x = input.to(key).reshape(*input.shape[:kept], math.prod(input.shape[kept:])).contiguous()
    edges, bins = edges.to(key), len(edges) - 1
    slots = torch.searchsorted(edges[1:-1].contiguous(), x, right=not right)
    for i, outside in enumerate((x < edges[0], x > edges[-1], x != x)):
        slots = slots.masked_fill(outside, bins + i)
    return slots


def _composite(
    input: Tensor,
    weight: Tensor | None,
    edges: Tensor | None,
    bins: int,
    low: float | None,
    high: float | None,
    axes: int,
    right: bool,
    outside: bool,
) -> tuple[Tensor, Tensor]:
    used = _even_edges(input, bins, low, high, right) if edges is None else edges
    slots, bins = _slots(input, used, axes, right), len(used) - 1
    amounts = torch.ones_like(slots) if weight is None else weight.to(float_type(weight.dtype))
    hist = amounts.new_zeros(*slots.shape[:-1], bins + OUTSIDE).scatter_add(
        -1, slots, amounts.reshape(slots.shape)
    )
    return hist[..., : bins + OUTSIDE * outside], used if edges is None else edges.new_empty(0)


def _backward_composite(
    grad: Tensor, input: Tensor, edges: Tensor, axes: int, right: bool, outside: bool
) -> Tensor:
    padded = torch.nn.functional.pad(grad, (0, OUTSIDE))
    return padded.gather(-1, _slots(input, edges, axes, right)).reshape(input.shape)


def _save(args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> Sequence[Any]:
    input, _, edges, *_, axes, right, outside = args
    return input, outputs[1] if edges is None else edges, axes, right, outside


def _backward(grads: Gradients, saved: Sequence[Any], needed: Sequence[bool]) -> Gradients:
    return None, BACKWARD(grads[0], *saved), None


def _fake(
    input: Tensor, weight: Tensor | None, edges: Tensor | None, bins: int, *options: Any
) -> tuple[Tensor, Tensor]:
    *_, axes, _, outside = options
    columns = (bins if edges is None else edges.shape[0] - 1) + OUTSIDE * outside
    dtype = torch.int64 if weight is None else float_type(weight.dtype)
    hist = input.new_empty((*input.shape[: input.dim() - axes], columns), dtype=dtype)
    return hist, input.new_empty(
        bins + 1, dtype=float_type(input.dtype)
    ) if edges is None else edges.new_empty(0)


OP = Op("histogram", composite=_composite, fake=_fake, save=_save, backward=_backward, statistics=1)
BACKWARD = Op(
    "histogram_backward",
    composite=_backward_composite,
    fake=lambda grad, input, *_: grad.new_empty(input.shape),
)
