import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import torchx_ops as tx
from tests.ops.harness import KernelCalls


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False, "eps": 0.1}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {}),
        ("RMSNorm", {"elementwise_affine": False, "eps": 0.1}),
    ],
)
@pytest.mark.parametrize("shape", [6, (5, 6)])
def test_modules_equal_torchs(name, options, shape, our_kernels):
    ours, theirs = (getattr(package, name)(shape, **options) for package in (tx.nn, nn))
    assert isinstance(ours, type(theirs))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x, upstream = randn(3, 5, 6, requires_grad=True), randn(3, 5, 6)

    def results(module):
        output = module(x)
        return output, torch.autograd.grad(output, [x, *module.parameters()], upstream)

    with KernelCalls() as mode:
        assert_close(results(ours), results(theirs))
    assert len(mode.calls) == 2


def test_nested_and_complex_input_run_torchs_code():
    nested = torch.nested.nested_tensor([randn(2, 6), randn(3, 6)], layout=torch.jagged)
    assert_close(tx.nn.LayerNorm(6)(nested).values(), nn.LayerNorm(6)(nested).values())
    x = randn(3, 6, dtype=torch.complex64)
    assert_close(*(package.RMSNorm(6, elementwise_affine=False)(x) for package in (tx.nn, nn)))
