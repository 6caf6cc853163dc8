import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("tests.ops.harness")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def device():
    return "cpu"
