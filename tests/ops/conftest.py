import pytest


@pytest.fixture(autouse=True)
def our_kernels(our_kernels):
    """Small calls would go to torch."""
