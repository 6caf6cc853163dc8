"""What a GPU user is told when memory runs out, or when a CUDA graph would go stale."""

import gc
import weakref
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch import ones, tensor
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import PackedSequence
from torch.testing import assert_close

import torchx_ops as tx
from tests.emulator import emulated_gpu
from tests.ops.test_cuda import gpu as gpu
from tests.ops.test_cuda import needs_gpu
from torchx_ops.ops import out_of_memory

HUGE = (2**28, 2**20)


@contextmanager
def runs_out(op, kind=torch.OutOfMemoryError, detail=""):
    """The words that accelerate, Lightning and toma look for, in the error's one argument."""
    with pytest.raises(kind, match=rf"^{op}: CUDA out of memory\.") as caught:
        yield
    assert len(caught.value.args) == 1 and detail in str(caught.value)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_output_that_does_not_fit(requires_grad, gpu):
    x = ones(1, device=gpu, requires_grad=requires_grad).expand(HUGE)
    with runs_out("masked_softmax"):
        tx.masked_softmax(x)
    with runs_out("masked_softmax"), torch.inference_mode():
        tx.masked_softmax(x)
    with runs_out("masked_softmax"):
        torch.ops.torchx_ops.masked_softmax(x, None, 1.0, False)
    with runs_out("masked_softmax", RuntimeError), torch.inference_mode():  # passes no Python
        torch.ops.torchx_ops.masked_softmax(x, None, 1.0, False)
    assert tx.masked_softmax(ones(2, device=gpu)).tolist() == [0.5, 0.5]


def test_contiguous_copy_that_does_not_fit(gpu):
    x = ones(1, device=gpu).expand(2**48, 1, 1)
    lengths = ones(1, dtype=torch.int64, device=gpu).expand(2**48)
    with runs_out("sequence_pool", detail=f"shape ({2**48},)"):
        tx.sequence_pool(x, "sum", lengths=lengths)


def test_batch_size_finder_recovers_and_the_failed_input_is_freed(gpu):
    memory = pytest.importorskip("accelerate.utils.memory")
    x = ones(1, device=gpu).expand(HUGE)
    alive = weakref.ref(x)
    gc.disable()
    try:
        tx.masked_softmax(x)
    except RuntimeError as error:
        assert memory.should_reduce_batch_size(error)
    finally:
        del x
        freed = alive() is None
        gc.enable()
    assert freed


@pytest.mark.emulated
@pytest.mark.parametrize("is_out_of_memory", [True, False])
def test_failure_inside_torchs_product(is_out_of_memory, monkeypatch):
    """The binding gets no reason from torch, so only the allocator's count can tell."""
    failures = []

    def product(a, b, *, out):
        failures.append(is_out_of_memory)
        raise RuntimeError("no product")

    monkeypatch.setattr(out_of_memory, "_failed_allocations", lambda device: sum(failures))
    monkeypatch.setattr(out_of_memory, "_failures_seen", Counter())
    with emulated_gpu(0), torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("mm.out", product, "CPU", allow_override=True)
        for _ in range(2):
            with pytest.raises(RuntimeError) as caught:
                tx.linear_cross_entropy(ones(2, 3), ones(4, 3), tensor([0, 1]))
            assert isinstance(caught.value, torch.OutOfMemoryError) == is_out_of_memory
    assert len(failures) == 2


@pytest.mark.parametrize(
    "message",
    [
        "pad: CUDA error: out of memory",  # the driver could not load a kernel
        "CUDA out of memory. Tried to allocate 2.00 GiB. (originally from f() API call failed)",
    ],
)
def test_reports_of_the_driver_and_of_torch(message):
    with runs_out("pad"):
        out_of_memory.raise_if_out_of_memory("pad", RuntimeError(message), [ones(1)])


def test_cpu_is_not_taken_for_a_gpu():
    with pytest.raises(RuntimeError, match="masked_softmax: out of memory for") as caught:
        tx.masked_softmax(ones(1).expand(HUGE))
    assert type(caught.value) is RuntimeError


@needs_gpu
def test_copy_by_torch_that_does_not_fit():
    """rope's binding has torch copy its tables, where their strides differ."""
    x = ones(1, device="cuda").expand(2**40, 16)
    cos, sin = (ones(size, device="cuda").expand(2**40, 8) for size in (1, 8))
    for _ in range(2):
        with runs_out("rope", detail="aten::contiguous"):
            tx.rope(x, cos, sin)


def ragged_calls():
    """Each takes x of shape (2, 4, 8) and the lengths 4 and 2, or offsets 0, 4 and 6."""

    def module(make, call=lambda module, x, lengths: module(x, lengths=lengths)):
        def prepare(device):
            made = make(device=device).eval()
            return lambda x, lengths: call(made, x, lengths)

        return prepare, [4, 2], [1, 3]

    def of_lengths(call):
        return lambda device: call, [4, 2], [1, 3]

    def of_offsets(call):
        return lambda device: lambda x, at: call(x.flatten(0, 1), at), [0, 4, 8], [0, 1, 8]

    def varlen(x, offsets):
        x, longest = x.unsqueeze(1), {"max_query_length": 8, "max_key_length": 8}
        return tx.varlen_attention(x, x, x, offsets, offsets, **longest)

    return {
        "attention": of_lengths(lambda x, n: tx.attention(*[x.unsqueeze(1)] * 3, key_lengths=n)),
        "sequence_pool": of_lengths(lambda x, n: tx.sequence_pool(x, "sum", lengths=n)),
        "context_window": of_lengths(lambda x, n: tx.context_window(x, -1, 3, lengths=n)),
        "varlen_attention": of_offsets(varlen),
        "sequence_expand": of_offsets(
            lambda x, at: tx.sequence_expand(x.view(2, 32), at, tokens=8)
        ),
        "LSTM": module(
            lambda device: tx.nn.LSTM(8, 8, batch_first=True, device=device),
            lambda lstm, x, lengths: lstm(x, lengths=lengths)[0],
        ),
        "TransformerEncoderLayer": module(
            lambda device: tx.nn.TransformerEncoderLayer(8, 1, 8, batch_first=True, device=device)
        ),
    }


CALLS = ragged_calls()
REFUSAL = r": \w+ must not be on the CPU during CUDA graph capture"


@contextmanager
def pretended_capture():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        yield


@pytest.mark.parametrize("name", CALLS)
def test_each_path_refuses_host_lengths_in_a_capture(name):
    prepare, values, _ = CALLS[name]
    call, counts = prepare("cpu"), tensor(values)
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(2, 4, 8, device="cuda")
        with pretended_capture(), pytest.raises(RuntimeError, match=name + REFUSAL):
            call(x, counts)


def test_packed_sequence_is_refused_in_a_capture():
    gru, sizes = tx.nn.GRU(8, 8), tensor([2, 2, 1, 1])
    with FakeTensorMode():
        x = torch.empty(6, 8, device="cuda")
    with pretended_capture(), pytest.raises(RuntimeError, match=f"GRU{REFUSAL}.*padded batch"):
        gru(PackedSequence(x, sizes))


@needs_gpu
@pytest.mark.parametrize("name", CALLS)
@torch.no_grad()
def test_capture_refuses_host_lengths_and_replays_new_ones_on_the_gpu(name):
    prepare, values, new_values = CALLS[name]
    call, x = prepare("cuda"), torch.randn(2, 4, 8, device="cuda")
    on_host, on_gpu = tensor(values), tensor(values, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call(x, on_gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        with pytest.raises(RuntimeError, match=name + REFUSAL):
            call(x, on_host)
        captured = call(x, on_gpu)
    on_gpu.copy_(tensor(new_values))
    graph.replay()
    assert_close(captured, call(x, on_gpu), rtol=1e-3, atol=1e-3)
