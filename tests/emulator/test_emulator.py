"""The emulator catches planted faults, and lays fragments out as the hardware does."""

import ctypes
import math
from itertools import product

import pytest
import torch

from tests import emulator
from tests.builds import python, sanitizer_environment

pytestmark = pytest.mark.emulated


def probe(name, words=None, on=0, *, current=None, stream=None, threads=64, shared=1024, allow=0):
    """Runs a kernel of probes.cu on 512 words, which lie on device `on`, and returns them."""
    words = torch.arange(512, dtype=torch.int32) if words is None else words.contiguous()
    current, stream = (on if index is None else index for index in (current, stream))
    library = emulator.load()
    library.emulator_select(on, 1)
    pointer = ctypes.c_void_p(words.data_ptr())
    error = library.emulator_probe(name.encode(), pointer, current, stream, threads, shared, allow)
    if error:
        raise RuntimeError(error.decode())
    return words


def test_missing_barrier_shows_in_one_thread_order():
    def is_right(name, device):
        return probe(name, on=device)[32:64].tolist() == list(range(32))

    assert [is_right("barrier", device) for device in (0, 1)] == [True, True]
    assert [is_right("no barrier", device) for device in (0, 1)] == [True, False]


def test_copies_arrive_only_at_the_wait():
    assert probe("wait").tolist() == list(range(512))
    assert probe("no wait")[:256:4].view(torch.float32).isnan().all()


@pytest.mark.parametrize(
    ("name", "mistake", "message"),
    [
        ("overrun shared", {}, "a write outside shared memory"),
        ("wait", {"shared": 1008}, "outside shared memory"),
        ("misalign", {}, "misaligned"),
        ("diverge", {}, "diverged"),
        ("barrier", {"threads": 1056}, "invalid block"),
        ("barrier", {"on": 1, "current": 0}, "not launched on the tensors' device"),
        ("barrier", {"on": 1, "stream": 0}, "not on the current stream"),
        ("barrier", {"on": 1, "shared": 100 << 10, "allow": 1}, "than the device has"),
    ],
)
def test_fault(name, mistake, message):
    with pytest.raises(RuntimeError, match=message):
        probe(name, **mistake)


def test_each_device_has_its_own_function_attributes():
    probe("barrier", on=0, shared=64 << 10, allow=1)
    probe("barrier", on=0, shared=64 << 10)
    with pytest.raises(RuntimeError, match="more shared memory than was allowed"):
        probe("barrier", on=1, shared=64 << 10)


@pytest.mark.slow
def test_sanitizer_catches_a_write_past_a_tensor():
    code = f"from {__name__} import probe; probe('overrun global')"
    report = python("-c", code, **sanitizer_environment()).stderr
    assert "heap-buffer-overflow" in report and "overrun_global" in report


def layout(thread_modes, value_modes):
    """(32, values): the offset of each lane's values, from CuTe's (size, stride) pairs."""

    def offsets(modes):
        sizes, strides = zip(*reversed(modes), strict=True)
        points = product(*map(range, sizes))
        return torch.tensor([sum(map(math.prod, zip(p, strides, strict=True))) for p in points])

    return offsets(thread_modes)[:, None] + offsets(value_modes)


# The figures below are those of NVIDIA's CUTLASS 4.2, in cute/atom/mma_traits_sm80.hpp and
# copy_traits_sm75.hpp. Offsets are column-major in A (m, k), B (n, k) and C (m, n).
C_LAYOUT = layout([(4, 32), (8, 1)], [(2, 16), (2, 8)])
OPERAND_LAYOUTS = {
    2: (
        layout([(4, 32), (8, 1)], [(2, 16), (2, 8), (2, 128)]),
        layout([(4, 16), (8, 1)], [(2, 8), (2, 64)]),
    ),
    4: (layout([(4, 16), (8, 1)], [(2, 8), (2, 64)]), layout([(4, 8), (8, 1)], [(2, 32)])),
}
# In 16-bit elements of the 32 rows laid end to end.
LDMATRIX_LAYOUTS = {
    "ldmatrix": layout([(32, 2)], [(2, 1), (4, 64)]),
    "ldmatrix.trans": layout([(4, 16), (8, 1)], [(2, 8), (4, 64)]),
}


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32"])
def test_mma_has_the_layouts_of_cute(name):
    dtype = getattr(torch, name)
    depth = 32 // dtype.itemsize
    a, b, c = (torch.randint(-9, 10, size).float() for size in [(16, depth), (8, depth), (16, 8)])
    a_layout, b_layout = OPERAND_LAYOUTS[dtype.itemsize]
    words = torch.zeros(32, 16, dtype=torch.int32)
    words[:, :4] = a.T.flatten()[a_layout].to(dtype).view(torch.int32)
    words[:, 4:6] = b.T.flatten()[b_layout].to(dtype).view(torch.int32)
    words[:, 8:12] = c.T.flatten()[C_LAYOUT].view(torch.int32)
    result = probe(f"mma {name}", words).view(torch.float32)[:, 8:12]
    assert torch.equal(result, (c + a @ b.T).T.flatten()[C_LAYOUT])


@pytest.mark.parametrize("name", LDMATRIX_LAYOUTS)
def test_ldmatrix_has_the_layout_of_cute(name):
    result = probe(name, torch.arange(1024, dtype=torch.int16))
    assert torch.equal(result[:256].view(32, 8).long(), LDMATRIX_LAYOUTS[name])
