"""Chooses and loads the compiled libraries."""

import os
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parents[1]


def instruction_sets() -> list[str]:
    """The CPU builds that this machine can run, the fastest last."""
    extensions = {"AVX2": ["avx2"], "AVX512": ["avx2", "avx512"]}
    return ["baseline", *extensions.get(torch.backends.cpu.get_cpu_capability(), [])]


def _load_cpu_library() -> str:
    available = instruction_sets()
    name = os.environ.get("TORCHX_OPS_CPU") or available[-1]
    if name not in available:
        raise ImportError(f"TORCHX_OPS_CPU must be one of {available} here, got {name!r}")
    path = _PACKAGE / f"_cpu_{name}.so"
    if not path.exists():
        raise ImportError(f"{path} is not built: run `pip install -e .` in the source folder")
    torch.ops.load_library(path)
    return name


INSTRUCTION_SET = _load_cpu_library()
