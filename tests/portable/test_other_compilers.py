"""The CPU kernels built by Clang, and for Arm."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import native_build
from tests.builds import build_once, python

pytestmark = pytest.mark.slow
ARM = "aarch64-linux-gnu-g++"


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


def driver_output(name, *runner):
    """Built as the package's kernels are, by the compiler that CXX names."""
    kernels = native_build.cpu_kernels("kernels")
    kernels = replace(kernels, sources=(*kernels.sources, Path(__file__).with_name("driver.cpp")))
    folder = build_once(native_build.Library("driver", (kernels,), links_torch=False), name).parent
    subprocess.run(
        [*native_build.compiler(), "-static", *folder.glob("kernels/*.o"), "-o", folder / "driver"],
        check=True,
    )
    return np.array(subprocess.check_output([*runner, folder / "driver"]).split(), float)


@needs(ARM, "qemu-aarch64")
def test_arm_gives_what_this_machine_gives(monkeypatch):
    """The rest of the suite holds this machine's kernels to their composites."""
    expected = driver_output("driver")
    monkeypatch.setenv("CXX", ARM)
    assert np.isfinite(expected).all() and abs(expected).max() > 2
    np.testing.assert_allclose(
        driver_output("driver-arm", "qemu-aarch64"), expected, rtol=1e-4, atol=2e-5
    )


@needs("clang++")
def test_clang_build_passes_the_kernel_tests(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "clang++")
    monkeypatch.setenv("TORCHX_OPS_CUDA", "0")
    package = shutil.copytree(
        native_build.ROOT / "torchx_ops",
        tmp_path / "torchx_ops",
        ignore=shutil.ignore_patterns("*.so"),
    )
    for path in native_build.build(
        native_build.package_libraries(), native_build.ROOT / "build/clang"
    ):
        shutil.copy(path, package / f"_{path.name}")
    selection = [
        "-q",
        "--tb=line",
        "-m",
        "not (slow or emulated or cuda)",
        "tests/ops/test_contract.py",
        "tests/data/test_tokenizers.py",
    ]
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import pytest, torchx_ops; "
        f"assert torchx_ops.__path__ == [{str(package)!r}]; sys.exit(pytest.main({selection}))"
    )
    result = python("-c", code)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr
