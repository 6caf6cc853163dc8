"""Time, memory and the machine's ceilings."""

import ctypes
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Call = Callable[[], object]


def interleaved_seconds(
    calls: Mapping[str, Call], budget: float, pick: Callable[..., float] = statistics.median
) -> dict[str, float]:
    """The median time of each call. They take turns, so that a noisy moment hits them alike."""
    repeats = {}
    for name, call in calls.items():
        call()  # compiles, and warms the caches
        repeats[name] = max(1, int(0.005 / _seconds(call, 1)))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + budget
    while min(map(len, samples.values())) < 3 or time.perf_counter() < deadline:
        for name, call in calls.items():
            samples[name].append(_seconds(call, repeats[name]))
    return {name: pick(times) for name, times in samples.items()}


def _seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def peak_bytes(call: Call) -> float:
    """How far one call raises resident memory, the kernels' scratch included. NaN off Linux."""
    if sys.platform != "linux":
        return float("nan")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _high_water_mark()
    call()
    return _high_water_mark() - before


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def ceilings() -> tuple[float, float]:
    """FLOP/s of a large matrix product, and bytes/s read plus written by a large copy."""
    a, product = torch.randn(2, 2048, 2048)
    source, target = torch.randn(2, 2**25)
    calls = {"product": lambda: torch.mm(a, a, out=product), "copy": lambda: target.copy_(source)}
    seconds = interleaved_seconds(calls, 2, min)
    return 2 * len(a) ** 3 / seconds["product"], 2 * source.nbytes / seconds["copy"]
