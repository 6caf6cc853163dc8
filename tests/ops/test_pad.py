import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import randn, tensor
from torch.testing import assert_close

import torchx_ops as tx
from tests.ops.harness import permuted
from torchx_ops.check.accuracy import outputs_and_gradients
from torchx_ops.check.cases.pad import MODES

pytestmark = pytest.mark.kernel
every_mode = pytest.mark.parametrize("mode", MODES)
NUMPY_MODES = {"replicate": "edge", "circular": "wrap"}


@pytest.mark.parametrize(
    ("mode", "widths", "padded", "grad"),
    [
        ("symmetric", (2, 4), [2, 1, 1, 2, 3, 3, 2, 1, 1], [4, 3, 2]),
        ("reflect", (3, 5), [2, 3, 2, 1, 2, 3, 2, 1, 2, 3, 2], [2, 6, 3]),
        ("circular", (4, 5), [3, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2], [4, 4, 4]),
        ("replicate", (2, 1), [1, 1, 1, 2, 3, 3], [3, 1, 2]),
    ],
)
def test_known_results(mode, widths, padded, grad, device):
    x = tensor([1.0, 2, 3], device=device, requires_grad=True)
    y = tx.nn.Pad(widths, mode)(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == (padded, grad)


def numpy_pad(x, pairs, mode):
    def crop(x):
        return x[
            tuple(
                slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(x.shape, pairs, strict=True)
            )
        ]

    def grow(x):
        return np.pad(x, np.maximum(pairs, 0), NUMPY_MODES.get(mode, mode))

    return grow(crop(x)) if mode == "circular" else crop(grow(x))


AXIS = st.tuples(
    st.integers(1, 9), st.just((0, 0)) | st.tuples(st.integers(-3, 11), st.integers(-3, 11))
)


@every_mode
@given(
    st.lists(AXIS, min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.float64]),
    st.randoms(),
)
def test_equals_numpy(mode, device, axes, dtype, random):
    shape, pairs = zip(*axes, strict=True)
    assume(all(n + min(a, 0) + min(b, 0) > 0 for n, (a, b) in axes))
    labels = np.arange(1, np.prod(shape) + 1).reshape(shape)
    expected = numpy_pad(labels, pairs, mode)
    x = permuted(tensor(labels, dtype=dtype, device=device), random).requires_grad_()
    y = tx.pad(x, [width for pair in reversed(pairs) for width in pair], mode)
    np.testing.assert_array_equal(y.numpy(force=True), expected)

    grad = permuted(torch.randint_like(y, 9), random)
    y.backward(grad)
    sums = np.bincount(expected.ravel(), grad.cpu().numpy().ravel(), labels.size + 1)[1:]
    np.testing.assert_array_equal(x.grad.cpu().flatten(), sums)


@pytest.mark.parametrize("mode", MODES[:4])
@pytest.mark.parametrize(
    "widths", [(3, 5, 2, 3, 1, 2), (-2, 4, 3, -1, 0, 0), (5, -4, -1, -1, 1, -1)]
)
def test_equals_torch(mode, widths, device):
    x = randn(2, 4, 12, 9, device=device)
    results = [
        outputs_and_gradients(lambda x, f=f: f(x, widths, mode), [x]) for f in (tx.pad, F.pad)
    ]
    assert_close(*results, rtol=0, atol=0)


@every_mode
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.uint8,
        torch.float8_e4m3fn,
        torch.int16,
        torch.uint32,
        torch.int64,
        torch.complex128,
    ],
    ids=str,
)
def test_any_type_moves_its_bits(mode, dtype, device):
    bits = torch.randint(
        2 if dtype == torch.bool else 256, (9, 3, 150, dtype.itemsize), dtype=torch.uint8
    )
    y = tx.pad(bits.to(device).view(dtype)[..., 0], (70, 5, 1, 2), mode)
    expected = numpy_pad(bits.numpy(), [(0, 0), (1, 2), (70, 5), (0, 0)], mode)
    np.testing.assert_array_equal(y[..., None].view(torch.uint8).cpu(), expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, 2**62 + 1),
        (torch.float64, 0.1),
        (torch.float32, -0.0),
        (torch.bool, True),
        (torch.complex64, 1 - 2j),
    ],
)
def test_value_is_exact(dtype, value, device):
    y = tx.pad(torch.zeros(1, dtype=dtype, device=device), (40, 0), value=value)
    assert {repr(x) for x in y[:40].tolist()} == {repr(value)}


@every_mode
def test_complex_gradient(mode, device):
    x = randn(2, 3, dtype=torch.complex128, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: tx.pad(x, (2, 1, 1, 0), mode), [x], fast_mode=True)


@every_mode
@pytest.mark.parametrize("shape", [(2, 3, 9, 8), (1, 300, 4, 5), (2, 8, 3, 4, 5)])
@pytest.mark.parametrize("widths", [(2, 1), (3, 5, 2, 3, 1, 2)])
def test_channels_last_is_kept(mode, shape, widths, device):
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    x, module = randn(shape, device=device), tx.nn.Pad(widths, mode)
    results = outputs_and_gradients(
        module, [x.to(memory_format=layout)], lambda g: g.to(memory_format=layout)
    )
    assert all(result.is_contiguous(memory_format=layout) for result in results)
    assert_close(results, outputs_and_gradients(module, [x]))


def test_ten_padded_axes(device):
    x = randn([2] * 10, device=device)
    np.testing.assert_array_equal(
        tx.pad(x, (1, 0) * 10, "reflect").cpu(), np.pad(x.cpu(), (1, 0), "reflect")
    )


def test_widths_may_follow_a_dynamic_shape():
    def to_multiple_of_8(x):
        return tx.pad(x, (0, -x.shape[-1] % 8), "reflect")

    torch.compiler.reset()
    compiled = torch.compile(to_multiple_of_8, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for x in (randn(3, 5), randn(3, 13), randn(3, 18)):
            assert_close(*(outputs_and_gradients(f, [x]) for f in (compiled, to_multiple_of_8)))
