import math
from functools import partial
from typing import Any

from torch import randn

import torchx_ops as tx
from torchx_ops.check.accuracy import Case
from torchx_ops.check.cases.operands import Shape

MODES = ("constant", "reflect", "replicate", "circular", "symmetric")


def pad(
    name: str, shape: Shape, widths: Shape, mode: str, small: bool = False, **options: Any
) -> Case:
    function = partial(tx.pad, pad=widths, mode=mode, **options)
    terms = math.prod(1 + abs(width) for width in widths)
    return Case(f"pad-{mode}-{name}", function, lambda: [randn(shape)], terms, small)


CASES = [
    pad("tiny", (2, 3), (1, -1, 2, 0), "constant", small=True, value=1.5),
    pad("tiny", (2, 3, 2), (3, 1, -1, 2), "reflect", small=True),
    pad("no-input", (0, 3), (1, 1, 2, 0), "constant"),
    pad("no-output", (4, 3), (-1, -2), "replicate"),
    pad("scalar", (), (), "circular"),
    *(pad("channels", (2, 4, 12, 31), (3, 5, 2, 3, 1, 2), mode) for mode in MODES),
    *(pad("mixed-signs", (9, 20, 70), (-3, 40, 4, -6), mode) for mode in MODES),
    *(pad("wide", (2, 3), (700, 9001, 5, 0), mode) for mode in MODES),
    *(pad("long", (2, 17000), (9000, 33), mode) for mode in MODES),
    *(pad("inner-channels", (3000, 3), (0, 0, 40, 2900), mode) for mode in MODES),
]
