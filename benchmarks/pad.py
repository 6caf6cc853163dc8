from functools import partial

import torch
import torch.nn.functional as F

import torchx_ops as tx
from benchmarks.workload import (
    CLONE,
    OURS,
    Traffic,
    Workload,
    forward_backward,
    forward_only,
)
from torchx_ops.check.cases.pad import MODES

type Shape = tuple[int, ...]


def forward(
    shape: Shape, widths: Shape, mode: str, layout: torch.memory_format = torch.contiguous_format
) -> Workload:
    x = torch.randn(shape).to(memory_format=layout)
    contenders = {
        OURS: forward_only(tx.pad, x, widths, mode),
        CLONE: forward_only(torch.clone, tx.pad(x, widths, mode)),
    }
    if mode != "symmetric":
        contenders["F.pad"] = forward_only(F.pad, x, widths, mode)
    return Workload(contenders, targets={CLONE: 0.85, "F.pad": 1})


def both_ways(shape: Shape, widths: Shape, mode: str) -> Workload:
    x = torch.randn(shape)
    grad = torch.randn_like(tx.pad(x, widths, mode))
    reaching_x = x.nbytes if mode == "constant" else grad.nbytes
    functions = {
        OURS: lambda x, p: tx.pad(x, widths, mode),
        "F.pad": lambda x, p: F.pad(x, widths, mode),
    }
    return Workload(
        {name: forward_backward(f, [x], grad) for name, f in functions.items()},
        traffic=[Traffic(x.nbytes, grad.nbytes), Traffic(reaching_x, x.nbytes)],
        targets={"F.pad": 1},
    )


_IMAGES = ((32, 64, 56, 56), (3, 5, 2, 3))
WORKLOADS = {
    **{f"pad 32x64x56x56, {mode}, forward": partial(forward, *_IMAGES, mode) for mode in MODES},
    **{
        f"pad 24x48x60x70, {mode}, forward": partial(forward, (24, 48, 60, 70), (2, 4, 1, 3), mode)
        for mode in MODES
    },
    "pad 32x64x56x56, reflect, channels-last, forward": partial(
        forward, *_IMAGES, "reflect", torch.channels_last
    ),
    "pad 128x256x14x14 by 1, reflect, forward": partial(
        forward, (128, 256, 14, 14), (1, 1, 1, 1), "reflect"
    ),
    "pad 16x160000 by 200, reflect, forward": partial(forward, (16, 160000), (200, 200), "reflect"),
    "pad 32x64x56x56, constant": partial(both_ways, *_IMAGES, "constant"),
    "pad 32x64x56x56, reflect": partial(both_ways, *_IMAGES, "reflect"),
}
