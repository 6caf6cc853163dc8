import os
import subprocess
import sys

import pytest

from torchx_ops.ops import library

OTHERS = [name for name in library.instruction_sets() if name != library.INSTRUCTION_SET]


def python(name, *arguments):
    environment = {**os.environ, "TORCHX_OPS_CPU": name}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", OTHERS)
def test_kernels_pass_on(name, pytestconfig):
    selection = ("-m", "kernel and not slow", str(pytestconfig.rootpath / "tests/ops"))
    result = python(name, "-m", "pytest", "-x", "-p", "no:cacheprovider", *selection)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr
    assert f"torchx_ops: {name} kernels" in result.stdout


def test_unavailable_set_is_refused():
    result = python("avx1024", "-c", "import torchx_ops")
    assert "TORCHX_OPS_CPU must be one of ['baseline'" in result.stderr
