import hypothesis
import pytest
import torch

from torchx_ops.ops import library

pytest.register_assert_rewrite("tests.ops.harness")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


def pytest_report_header():
    return f"torchx_ops: {library.INSTRUCTION_SET} kernels, torch {torch.__version__}"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def device():
    return "cpu"
