"""The CPU library under AddressSanitizer and UBSan, in a copy of the package."""

import shutil

import native_build
from tests.builds import build_once
from torchx_ops.ops import library

# AVX-512 reads the tail of a row with masked loads, which the sanitizer does not watch.
INSTRUCTION_SET = library.instruction_sets()[:2][-1]
FLAGS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
# Checks on every pointer keep the kernels' closures in memory, and the build then takes many times
# as long. A null or wild pointer still faults.
QUICK = (
    *("-O1", "-g1", "--param=asan-instrumentation-with-call-threshold=0"),
    "-fno-sanitize=null,alignment,object-size,pointer-overflow,vptr",
    "-fno-sanitize-address-use-after-scope",
)


def copy_package(folder):
    """Python started in `folder` then imports the sanitized library as the ordinary one."""
    kernel_flags = (*native_build.INSTRUCTION_SETS[INSTRUCTION_SET], *FLAGS, *QUICK)
    objects = (
        native_build.cpu_kernels("kernels", *kernel_flags),
        native_build.bindings("bindings", "CPU", *FLAGS, *QUICK),
    )
    built = build_once(native_build.Library("sanitized", objects, FLAGS), "sanitized-cpu")
    ignored = shutil.ignore_patterns("_cpu_*.so", "_cuda.so")
    for name in ("torchx_ops", "tests"):
        shutil.copytree(native_build.ROOT / name, folder / name, ignore=ignored)
    for name in ("native_build.py", "pyproject.toml"):
        shutil.copy(native_build.ROOT / name, folder)
    shutil.copy(built, folder / f"torchx_ops/_cpu_{INSTRUCTION_SET}.so")
