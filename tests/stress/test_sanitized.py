import sys

import pytest

from tests.builds import python, sanitizer_environment
from tests.stress import sanitized

SELECTION = (
    "tests/stress/test_properties.py",
    "tests/stress/test_random_calls.py",
    "tests/ops/test_contract.py::test_accuracy",
    "tests/ops/test_bad_input.py",
)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer as Linux does")
def test_cpu_kernels_under_address_and_undefined_behavior_sanitizers(tmp_path):
    sanitized.copy_package(tmp_path)
    environment = {**sanitizer_environment(), "TORCHX_OPS_CPU": sanitized.INSTRUCTION_SET}

    def run(*arguments):
        result = python(*arguments, folder=tmp_path, **environment)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:6000]
        return result.stdout

    # The installed package would pass too, and show nothing.
    loaded = run("-c", "import torch, torchx_ops; print(*torch.ops.loaded_libraries)")
    assert str(tmp_path) in loaded
    run("-m", "pytest", "-x", "--capture=sys", "-m", "not (slow or emulated or cuda)", *SELECTION)
