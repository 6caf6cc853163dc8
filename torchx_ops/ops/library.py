"""Chooses and loads the compiled libraries."""

import functools
import os
import warnings
from pathlib import Path

import torch

from torchx_ops.ops.tracing import constant_when_compiled

_PACKAGE = Path(__file__).parents[1]


def instruction_sets() -> list[str]:
    """The CPU builds that this machine can run, the fastest last."""
    extensions = {"AVX2": ["avx2"], "AVX512": ["avx2", "avx512"]}
    return ["baseline", *extensions.get(torch.backends.cpu.get_cpu_capability(), [])]


def _load_cpu_library() -> str:
    if torch.torch_version.TorchVersion(torch.__version__) < "2.11.0a0":
        raise ImportError(
            f"torchx_ops needs torch 2.11 or newer, got {torch.__version__}: pip install -U torch"
        )
    available = instruction_sets()
    name = os.environ.get("TORCHX_OPS_CPU") or available[-1]
    if name not in available:
        raise ImportError(f"TORCHX_OPS_CPU must be one of {available} here, got {name!r}")
    path = _PACKAGE / f"_cpu_{name}.so"
    if not path.exists():
        raise ImportError(f"{path} is not built: run `pip install -e .` in the source folder")
    torch.ops.load_library(path)
    return name


def _load_cuda_library() -> str | None:
    """Returns why that failed. CPU use goes on regardless."""
    path = _PACKAGE / "_cuda.so"
    if torch.version.cuda is None:
        return "this torch has no CUDA"
    if not path.exists():
        return (
            "torchx_ops was built without its CUDA kernels; with nvcc on PATH, run "
            "`TORCHX_OPS_CUDA=1 pip install --force-reinstall --no-deps .` in the source folder"
        )
    try:
        torch.ops.load_library(path)
    except OSError as error:
        return f"the CUDA kernels did not load: {error.__cause__ or error}"
    return None


@functools.cache
def _gpu_is_supported(index: int) -> bool:
    if torch.version.hip is None and torch.cuda.get_device_capability(index) >= (8, 0):
        return True
    warnings.warn(
        f"torchx_ops: its kernels need an NVIDIA GPU of compute capability 8.0 or more, so "
        f"{torch.cuda.get_device_name(index)} runs slower, plain PyTorch versions of them",
        stacklevel=1,
    )
    return False


@constant_when_compiled
def has_kernels_for_gpu(index: int) -> bool:
    return _gpu_is_supported(index)


INSTRUCTION_SET = _load_cpu_library()
CUDA_PROBLEM = _load_cuda_library()
