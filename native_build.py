"""Describes the compiled libraries and builds them with ninja, for setup.py and the tests.

Each instruction set gets a library of its own, so the linker can never hand one set's copy of an
inline function to another.
"""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ninja

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
STABLE_ABI = "0x020b000000000000"  # torch 2.11
AVX2 = ("-mavx2", "-mfma", "-mf16c")
INSTRUCTION_SETS: dict[str, tuple[str, ...]] = {"baseline": ()}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = AVX2
    INSTRUCTION_SETS["avx512"] = (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")


@dataclass(frozen=True)
class Objects:
    """Sources compiled by one command. Libraries that name the same group share its objects."""

    name: str
    sources: tuple[Path, ...]
    command: tuple[str, ...]


@dataclass(frozen=True)
class Library:
    name: str
    objects: tuple[Objects, ...]
    link_flags: tuple[str, ...] = ()


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("torchx_ops builds against torch's headers: pip install 'torch>=2.11' first")
    folder = Path(spec.origin).parent
    if not (folder / "include/torch/csrc/stable/c/shim.h").exists():
        sys.exit("torchx_ops needs torch 2.11 or newer: pip install --upgrade torch")
    return folder


def compiler() -> tuple[str, ...]:
    command = shlex.split(os.environ.get("CXX", "c++"))
    if not shutil.which(command[0]):
        sys.exit(f"no C++ compiler named {command[0]}: install GCC or Clang, or set CXX")
    return tuple(command)


def compile_command(*flags: str) -> tuple[str, ...]:
    return (
        *compiler(),
        *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-psabi", f"-I{CSRC}"),
        *flags,
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    )


def sources(folder: Path, pattern: str = "*.cpp") -> tuple[Path, ...]:
    return tuple(sorted(folder.glob(pattern)))


def bindings(name: str, *flags: str) -> Objects:
    include = ("-isystem", str(torch_folder() / "include"))
    command = compile_command("-O2", f"-DTORCH_TARGET_VERSION={STABLE_ABI}", *include, *flags)
    return Objects(name, sources(CSRC), command)


def cpu_kernels(name: str, *flags: str) -> Objects:
    # Contraction makes a * b + c one instruction. Nothing here reorders sums or assumes finiteness.
    arithmetic = ("-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")
    return Objects(name, sources(CSRC / "cpu"), compile_command(*arithmetic, *flags))


def package_libraries() -> list[Library]:
    shared = bindings("cpu_bindings")
    return [
        Library(f"cpu_{name}", (shared, cpu_kernels(name, *flags)))
        for name, flags in INSTRUCTION_SETS.items()
    ]


def build(libraries: Sequence[Library], folder: Path = ROOT / "build/native") -> list[Path]:
    """Brings the libraries up to date in `folder`, and returns their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "build.ninja").open("w") as file:
        _write_rules(ninja.Writer(file, width=10_000), libraries)
    jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
    subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder, *jobs], check=True)
    return [folder / f"{library.name}.so" for library in libraries]


def _write_rules(writer: ninja.Writer, libraries: Sequence[Library]) -> None:
    compile_line = "$tool -MD -MF $out.d -c $in -o $out"
    writer.rule("compile", compile_line, "compile $out", depfile="$out.d", deps="gcc")
    writer.rule("link", "$tool -shared $in -o $out $flags", "link $out")

    def quoted(words: Sequence[str]) -> str:
        return ninja.escape(shlex.join(words))

    outputs: dict[Objects, list[str]] = {}
    for group in dict.fromkeys(group for library in libraries for group in library.objects):
        outputs[group] = [f"{group.name}/{source.name}.o" for source in group.sources]
        for source, output in zip(group.sources, outputs[group], strict=True):
            writer.build(output, "compile", str(source), variables={"tool": quoted(group.command)})
    # Importing torch loads its libraries, so none needs a search path at run time.
    torch_libraries = (f"-L{torch_folder() / 'lib'}", "-ltorch_cpu")
    for library in libraries:
        inputs = [output for group in library.objects for output in outputs[group]]
        flags = (*torch_libraries, *library.link_flags, *shlex.split(os.environ.get("LDFLAGS", "")))
        variables = {"tool": quoted(compiler()), "flags": quoted(flags)}
        writer.build(f"{library.name}.so", "link", inputs, variables=variables)
