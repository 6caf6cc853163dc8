"""Random changes to a call's arguments. They know no op, so a new one needs no code here."""

import math
import os
from random import Random

import torch
from torch import Tensor

from tests.ops.harness import permuted
from torchx_ops.check.accuracy import FLOAT_TYPES

ROUNDS = int(os.environ.get("STRESS_ROUNDS", "1"))
TYPES = [*FLOAT_TYPES, torch.bool, torch.uint8, torch.int32, torch.int64]
EXTREMES = [-(2**63), -(2**40), 2**40, 2**62, 2**63 - 1]


def seeded(name):
    return Random(f"{name} {os.environ.get('STRESS_SEED', '0')}")


def length(random, most, least=1):
    """Often small, or beside a multiple of the vector width."""
    near_vector = 8 * random.randint(1, max(most // 8, 1)) + random.randint(-1, 1)
    drawn = random.choice([random.randint(0, 4), random.randint(0, most), near_vector])
    return max(min(drawn, most), least)


def scattered(x, random):
    """The same values, with the axes in any order and gaps that would spoil a result if read."""
    if not isinstance(x, Tensor) or x.dim() == 0 or random.random() < 0.3:
        return x
    # No gap follows the last element, so that the sanitizer sees a read past it.
    gaps = [(random.choice([0, 0, 1, 3]), random.choice([1, 1, 1, 2])) for _ in x.shape]
    sizes = [
        start + max(step * (n - 1) + 1, 0) for n, (start, step) in zip(x.shape, gaps, strict=True)
    ]
    room = permuted(x.new_full(sizes, math.nan if x.is_floating_point() else 1), random)
    view = room[tuple(slice(start, None, step) for start, step in gaps)]
    return view.copy_(x.detach()).requires_grad_(x.requires_grad)


def shrunk(args, random):
    """Shortens all axes of one size, and sometimes its multiples, so that many calls stay valid."""
    sizes = sorted({n for x in args if isinstance(x, Tensor) for n in x.shape if n > 1})
    if not sizes:
        return list(args)
    old = random.choice(sizes)
    new = length(random, old - 1, 0)
    changes = {k * old: k * new for k in range(1, random.choice([2, 5]))}

    def shrink(x):
        if not isinstance(x, Tensor):
            return x
        y = x.detach()[tuple(slice(changes.get(n, n)) for n in x.shape)].clone()
        if x.dtype == torch.int64 and x.numel() and x.max() <= old:
            y = y.clamp(max=new - (int(x.max()) < old))  # lengths, offsets or indices on that axis
        return y.requires_grad_(x.requires_grad)

    return [shrink(x) for x in args]


def _changed_tensor(x, random):
    changes = [lambda: x.to(random.choice(TYPES)), lambda: x[None]]
    if x.numel() and x.dim():
        axis = random.randrange(x.dim())
        first = x.narrow(axis, 0, 1)
        changes += [
            lambda: x.select(axis, 0).clone(),
            lambda: first.clone(),
            lambda: first.clone().expand_as(x),
            lambda: x.narrow(axis, 0, random.choice([0, x.shape[axis] - 1])).clone(),
            lambda: torch.cat([x, first], axis),
            lambda: x.movedim(axis, -1),
        ]
    if x.numel() and x.dtype == torch.int64:
        values = x.flatten().clone()
        index = random.randrange(len(values))
        values[index] = _changed_integer(int(values[index]), random)
        changes += [lambda: values.view(x.shape)] * 6 + [lambda: x.flip(list(range(x.dim())))]
    return random.choice(changes)()


def _changed_integer(n, random):
    near = [-1, 0, 1, 2, 3, 4, *((n - 1, n + 1, 2 * n) if abs(n) < 2**20 else ())]
    return random.choice(EXTREMES if random.random() < 0.3 else near)


def _changed(x, random):
    if isinstance(x, Tensor):
        y = _changed_tensor(x.detach(), random)
        return y.requires_grad_(x.requires_grad and y.is_floating_point())
    if isinstance(x, bool):
        return not x
    if isinstance(x, int):
        return _changed_integer(x, random)
    if isinstance(x, float):
        return random.choice([0.0, 1.0, -0.5, random.random(), math.inf, -math.inf, math.nan])
    if isinstance(x, list):
        return random.choice([x[1:], x[2:], [*x, 1, 1], *[spoiled(x, random)] * 4])
    return x


def spoiled(args, random, optional=()):
    """Changes one or two arguments: a type, shape, length, offset or option. Most go wrong."""
    args = list(args)
    present = [index for index, x in enumerate(args) if x is not None]
    for index in random.sample(present, min(random.choice([1, 1, 2]), len(present))):
        dropped = index in optional and random.random() < 0.2
        args[index] = None if dropped else _changed(args[index], random)
    return args


def varied(args, random, optional=()):
    """Any mix of the above."""
    for _ in range(random.choice([0, 1, 1, 2])):
        args = shrunk(args, random)
    if random.random() < 0.5:
        args = spoiled(args, random, optional)
    return [scattered(x, random) for x in args]
