import math
from functools import partial
from typing import Any

from torch import Tensor, randn

import torchx_ops as tx
from torchx_ops.check.accuracy import Case
from torchx_ops.check.cases.operands import Make, Shape, bias, keep, padding


def softmax(
    name: str, shape: Shape, mask: Make | None = None, small: bool = False, **options: Any
) -> Case:
    def make() -> list[Tensor]:
        return [3 * randn(shape), *([mask()] if mask else [])]

    function = partial(tx.masked_softmax, **options)
    return Case(f"masked_softmax-{name}", function, make, shape[-1] + 8, small)


def dropout(name: str, shape: Shape, p: float, small: bool = False) -> Case:
    return Case(f"dropout-{name}", partial(tx.dropout, p=p), lambda: [randn(shape)], 1, small)


def norm(
    name: str,
    shape: Shape,
    *,
    affine: int = 2,
    center: float = 0,
    small: bool = False,
    **options: Any,
) -> Case:
    def make() -> list[Tensor]:
        return [randn(shape), randn(shape) + center, *randn(affine, shape[-1])]

    def function(
        x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> Any:
        return tx.dropout_add_layer_norm(x, residual, weight, bias, **options)

    terms = shape[-1] + math.prod(shape[:-1]) + 8
    return Case(f"dropout_add_layer_norm-{name}", function, make, terms, small)


CASES = [
    softmax("tiny", (2, 3, 4), lambda: keep(2, 1, 4), small=True, scale=0.5),
    softmax("tiny-bias", (2, 3, 4), lambda: bias(3, 4), small=True, scale=2.0, is_causal=True),
    softmax("plain", (37, 1000)),
    softmax("one-axis", (77,), lambda: keep(77)),
    softmax("long-rows", (3, 20011), lambda: keep(20011)),
    softmax("padding", (3, 4, 50, 131), lambda: padding(131, (0, 40), (70, 131), (0, 0))),
    softmax("causal", (2, 3, 70, 90), is_causal=True, scale=0.125),
    softmax("bias", (2, 3, 2, 9, 65), lambda: bias(2, 1, 2, 1, 65), scale=-0.5),
    softmax("row-mask", (40, 9), lambda: keep(40, 1)),
    softmax("no-rows", (0, 5)),
    softmax("no-columns", (5, 0)),
    dropout("tiny", (3, 5), 0.4, small=True),
    dropout("large", (37, 1999), 0.1),
    dropout("scalar", (), 0.01),
    dropout("all", (70,), 1.0),
    dropout("no-rows", (0, 3), 0.5),
    norm("tiny", (2, 3, 5), p=0.3, small=True),
    norm("tiny-sum", (3, 4), affine=1, return_sum=True, small=True),
    norm("large", (7, 100, 128), p=0.1, return_sum=True),
    norm("odd-width", (33, 771), p=0.5, eps=0.1),
    norm("wide", (3, 9001), p=0.1),
    norm("wide-many-rows", (5, 8200), return_sum=True),
    norm("two-warps", (11, 1000), p=0.1),
    norm("no-affine", (50, 20), affine=0),
    norm("far-from-zero", (20, 64), center=100),
    norm("evaluation", (9, 40), p=0.5, training=False),
    norm("no-rows", (0, 8), p=0.1),
    norm("no-width", (4, 0)),
]
