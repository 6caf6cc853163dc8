"""Compares the kernels with their composites, for `torchx-ops check` and for the tests."""
