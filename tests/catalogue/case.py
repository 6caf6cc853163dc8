"""A row of the catalogue's table, and the inputs that rows are made of."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch

from tests.catalogue.page import RECIPES

N = 100


class Case(NamedTuple):
    name: str
    layer: Callable
    formula: Callable  # takes the same arguments
    arguments: tuple  # a function among them is called, under the test's seed, to make one
    fixed: tuple = ()  # the places of float arguments that have no gradient

    def draw(self):
        return [x() if callable(x) else x for x in self.arguments]


def case(name, layer, formula, *arguments, fixed=()):
    return Case(name, layer, formula, arguments, fixed)


def recipe(name, formula, *arguments, fixed=()):
    return Case(name, RECIPES[name], formula, arguments, fixed)


def normal(*shape):
    return partial(torch.randn, shape, dtype=torch.float64)


def uniform(*shape, low=0.1, high=0.9):
    return lambda: torch.empty(shape, dtype=torch.float64).uniform_(low, high)


def chances(*shape):
    return lambda: normal(*shape)().softmax(-1)


def ids(count, *shape):
    return partial(torch.randint, count, shape)


def offsets_of(*lengths):
    return torch.tensor([0, *accumulate(lengths)])


def each(formula, batched=None):
    """Applies a formula to one sample at a time, cutting its first `batched` arguments, or all."""

    def looped(*arguments):
        count = batched or len(arguments)
        samples = zip(*arguments[:count], strict=True)
        return torch.stack([formula(*sample, *arguments[count:]) for sample in samples])

    return looped


def each_number(formula):
    """Applies a formula on Python's floats to every element."""
    return lambda x: x.clone().apply_(formula)
