"""What only the CUDA back end has to get right, on a GPU or where possible in emulation."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import randn, tensor
from torch.testing import assert_close

import torchx_ops as tx
from tests.builds import python
from tests.emulator import emulated_gpu
from tests.nn.compare import results
from torchx_ops.check.accuracy import as_tuple, leaves, outputs_and_gradients
from torchx_ops.check.cases import SMALL_CASES
from torchx_ops.ops import library
from torchx_ops.ops import recurrent as scan

small_cases = pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)


def needs_gpu(test):
    return pytest.mark.cuda(
        pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")(test)
    )


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.cuda),
        pytest.param(0, marks=pytest.mark.emulated),
    ]
)
def gpu(request):
    if request.param != "cuda":
        with emulated_gpu(request.param):
            yield "cpu"
    elif torch.cuda.is_available():
        yield "cuda"
    else:
        pytest.skip("no GPU")


@pytest.mark.parametrize("compiled", [False, True])
def test_tf32_only_where_torch_allows_it(compiled, gpu):
    inputs = list(randn(3, 1, 2, 70, 64, device=gpu))
    exact = outputs_and_gradients(tx.attention, [x.double() for x in inputs])
    attend = (
        torch.compile(tx.attention, fullgraph=True, backend="aot_eager")
        if compiled
        else tx.attention
    )

    def errors():
        pairs = zip(outputs_and_gradients(attend, inputs), exact, strict=True)
        return [(ours - truth).abs().max() for ours, truth in pairs]

    assert max(errors()) < 4e-6
    torch.set_float32_matmul_precision("high")
    try:
        assert all(2e-5 < error < 4e-3 for error in errors())
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "values",
    [[-1, 3, 9], [0, 2**40, 9], [0, 9, 4], [2, 5, 9], [0, -(2**63), 2**63 - 1], [0, 5, 71]],
)
def test_bad_offsets_and_lengths_stay_in_bounds_and_are_reported(values, dtype):
    x, offsets = randn(70, 2, 8, dtype=dtype), tensor(values)
    padded = x.transpose(0, 1)[None, :, :8].expand(3, -1, -1, -1)
    longest = {"max_query_length": 70, "max_key_length": 70}
    with emulated_gpu(1):
        with pytest.raises(RuntimeError, match=r"varlen_attention: .*device-side assert"):
            tx.varlen_attention(x, x, x, offsets, offsets, **longest)
        with pytest.raises(RuntimeError, match=r"attention: .*device-side assert"):
            tx.attention(padded, padded, padded, key_lengths=offsets)
        stats, options = (
            torch.ones(70, 2, 2, dtype=torch.promote_types(dtype, torch.float32)),
            (None, 0.0, 1.0, 0, False),
        )
        torch.ops.torchx_ops.varlen_attention_backward(
            x, x, stats, x, x, x, offsets, offsets, 70, 70, *options
        )


@pytest.mark.emulated
@pytest.mark.parametrize("values", [[-1, 3, 9], [0, 2**40, 9], [0, 9, 4], [0, 4, 8], [0, 1, 9]])
def test_bad_offsets_of_a_scan_stay_in_bounds_and_are_reported(values):
    weights, sequences = scan.Weights(randn(12, 3), randn(12, 4)), scan.Sequences(5, tensor(values))
    with emulated_gpu(1), pytest.raises(RuntimeError, match=r"recurrent: .*device-side assert"):
        scan.recurrent(scan.GRU, randn(9, 3), randn(2, 4), None, weights, sequences)


@pytest.mark.emulated
@pytest.mark.parametrize("values", [[-1, 3, 9], [0, 2**40, 9], [0, 9, 4], [0, -(2**63), 10]])
def test_bad_offsets_of_a_pool_and_bad_tags_stay_in_bounds_and_are_reported(values):
    with emulated_gpu(1):
        with pytest.raises(RuntimeError, match=r"sequence_pool: .*device-side assert"):
            tx.sequence_pool(randn(9, 3), "max", offsets=tensor(values))
        with pytest.raises(RuntimeError, match=r"crf_log_likelihood: .*device-side assert"):
            tx.crf_log_likelihood(randn(1, 3, 4), tensor([values]), randn(4, 4))


@pytest.mark.emulated
@pytest.mark.parametrize("wrong", [-1, 4, 2**40, -(2**63)])
def test_bad_targets_stay_in_bounds_and_are_reported(wrong):
    with emulated_gpu(1), pytest.raises(RuntimeError, match=r"cross_entropy: .*device-side assert"):
        tx.linear_cross_entropy(randn(2, 3), randn(4, 3), tensor([0, wrong]), weight=torch.ones(4))


@pytest.mark.skipif(not library.CUDA_PROBLEM, reason="the CUDA kernels are loaded")
def test_missing_cuda_library_is_explained():
    with pytest.raises(RuntimeError, match="masked_softmax: got a CUDA tensor, but "):
        torch.ops.torchx_ops.masked_softmax.default._op_dk(
            torch.DispatchKey.CUDA, randn(3), None, 1.0, False
        )


@needs_gpu
def test_bad_lengths_on_the_device_are_reported():
    code = (
        "import torch, torchx_ops as tx; x = torch.ones(1, 1, 4, 8, device='cuda');"
        "tx.attention(x, x, x, key_lengths=torch.tensor([5], device='cuda')).cpu()"
    )
    result = python("-c", code, TORCHX_OPS_ROUTE="ours")
    assert result.returncode and "lengths or offsets do not fit" in result.stdout + result.stderr


@needs_gpu
@small_cases
def test_side_stream_and_no_wait_for_the_device(case, deterministic):
    inputs = case.inputs(torch.float32, "cuda")
    expected = as_tuple(case(*inputs))
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        # Loading a kernel and growing a stream's memory pool may wait for the device.
        torch._foreach_copy_(late, inputs)
        case(*late)
        for x in late:
            x.zero_()
        side.synchronize()
        torch.cuda._sleep(1_000_000_000)  # a kernel on another stream would read the zeros
        torch._foreach_copy_(late, inputs)
        actual = as_tuple(case(*late))
        assert not side.query()
    side.synchronize()
    assert_close(actual, expected, rtol=0, atol=0)


@needs_gpu
@small_cases
def test_graph_capture(case):
    inputs = leaves(case.inputs(torch.float32, "cuda"))
    wanted = [x for x in inputs if x.requires_grad]

    def step():
        output = as_tuple(case.function(*inputs))[0]
        return output.detach(), *torch.autograd.grad(output.sin().sum(), wanted)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        captured = step()
    for seed in (5, 6):
        inputs[0].data.mul_(1.5)
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert_close(captured, step())


def test_threads_at_once(gpu):
    inputs = list(randn(8, 1, 2, 40, 128, device=gpu, dtype=torch.bfloat16))
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: tx.attention(x, x, x), inputs))
    assert_close(actual, [tx.attention(x, x, x) for x in inputs], rtol=0, atol=0)


@pytest.mark.parametrize("lengths_on_host", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
def test_encoder_equals_torch(lengths_on_host, norm_first, gpu):
    def encoder(package):
        torch.manual_seed(1)
        options = {"batch_first": True, "norm_first": norm_first}
        layer = package.TransformerEncoderLayer(32, 2, 48, 0.0, **options)
        return package.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(gpu)

    src, lengths = randn(3, 70, 32, device=gpu), tensor([70, 1, 33], device=gpu)
    past = torch.arange(70, device=gpu) >= lengths[:, None]
    given = lengths.cpu() if lengths_on_host else lengths

    def masked(module, x):
        return module(x, src_key_padding_mask=past).masked_fill(past[..., None], 0)

    expected = results(encoder(torch.nn).double(), masked, [src.double()])
    for call in (masked, lambda module, x: module(x, lengths=given)):
        actual = results(encoder(tx.nn), call, [src])
        assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("lengths_device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", [tx.models.TransformerClassifier, tx.models.LSTMClassifier])
def test_data_parallel(lengths_device, kind):
    model = kind(50, width=16).cuda().eval()
    parallel = torch.nn.DataParallel(model, [0, min(1, torch.cuda.device_count() - 1)])
    tokens = torch.randint(50, (5, 30), device="cuda")
    lengths = tensor([30, 0, 7, 2, 19], device=lengths_device)

    def step(module):
        logits = module(tokens, lengths)
        return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    assert_close(step(parallel), step(model))


@needs_gpu
@small_cases
def test_gpu_that_is_not_the_current_one(case):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    inputs = case.inputs(torch.float32, "cuda:1")
    with torch.cuda.device(1):
        expected = outputs_and_gradients(case, inputs)
    assert_close(outputs_and_gradients(case, inputs), expected)
