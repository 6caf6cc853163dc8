"""What the catalogue's table leaves out: layouts, modules, PyTorch's features and bad input."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.testing import assert_close

import torchx_ops as tx
from tests.catalogue import formulas as naive

OFFSETS = tensor([0, 2, 2, 5])
IDS = tensor([[0, 2], [1, 1], [2, -100], [0, 0], [1, 2]])
# Each takes a (5, 4) tensor.
CALLS = {
    "packed_window": lambda x: tx.context_window(x, -1, 3, padding=x[:2], offsets=OFFSETS),
    "padded_window": lambda x: tx.context_window(x.view(2, 5, 2), -1, 2, lengths=tensor([3, 5])),
    "expand": lambda x: tx.sequence_expand(x[:3], OFFSETS, tokens=6),
    "concat": lambda x: tx.sequence_concat(x, OFFSETS, 2 * x, tensor([0, 1, 3, 4]))[0],
    "circular_conv1d": lambda x: tx.circular_conv1d(x, x[:, :3]),
    "maxout": lambda x: tx.maxout(x, 2),
    "max_pyramid": lambda x: tx.spatial_pyramid_pool2d(x[None, None], 4),
    "mean_pyramid": lambda x: tx.spatial_pyramid_pool2d(x[None, None], 4, "mean"),
    "selective_linear": lambda x: tx.selective_linear(x, IDS, x[:3], x[0, :3]),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def with_gradient(call, x):
    y = call(x)
    return y, torch.autograd.grad(y.square().sum(), x)[0]


@every_call
def test_second_derivatives(call, device):
    x = torch.randn(5, 4, dtype=torch.float64, device=device, requires_grad=True)
    (grad,) = torch.autograd.grad(call(x).square().sum(), x, create_graph=True)
    assert_close(grad, with_gradient(call, x)[1])
    assert torch.autograd.gradgradcheck(call, [x], fast_mode=True, nondet_tol=1e-12 * x.is_cuda)


@every_call
def test_vmap_of_grad(call):
    xs = torch.randn(2, 5, 4, requires_grad=True)
    grads = torch.vmap(torch.func.grad(lambda x: call(x).square().sum()))(xs)
    assert_close(grads, torch.stack([with_gradient(call, x)[1] for x in xs]))


@every_call
def test_compiles_as_a_full_graph(call):
    x = torch.randn(5, 4, requires_grad=True)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_close(with_gradient(compiled, x), with_gradient(call, x))


@every_call
def test_keeps_its_type_and_device(call):
    x = torch.randn(5, 4, dtype=torch.bfloat16, requires_grad=True)
    y, grad = with_gradient(call, x)
    assert y.dtype == grad.dtype == torch.bfloat16
    assert call(x.to("meta")).shape == y.shape


@pytest.mark.parametrize(("start", "size"), [(-3, 2), (-1, 3), (2, 4)])
def test_padded_windows_are_the_packed_ones_and_never_read_padding(start, size):
    layer = tx.nn.ContextWindow(3, start, size, learned_padding=True)
    torch.nn.init.normal_(layer.padding)
    lengths = tensor([2, 0, 3], dtype=torch.int32)
    real = torch.arange(3) < lengths[:, None]
    x = torch.randn(3, 3, 3).where(real[..., None], torch.nan).requires_grad_()
    y, grad = with_gradient(lambda x: layer(x, lengths=lengths), x)
    assert_close(y[real], naive.context_window(x[real], OFFSETS, start, size, layer.padding))
    assert not y[~real].any() and not grad[~real].any()
    assert_close(layer(x[2:]), y[2:])
    packed = layer(torch.cat([x[real], x[1]]), offsets=OFFSETS)
    assert_close(packed, F.pad(y[real], (0, 0, 0, 3)))


def test_rows_past_the_last_offset():
    assert tx.sequence_expand(tensor([7, 8, 9]), OFFSETS, tokens=6).tolist() == [7, 7, 9, 9, 9, 0]
    a, b = tensor([1, 2, -1]), tensor([3, 4, -2])
    joined, offsets = tx.sequence_concat(a, tensor([0, 1, 2]), b, tensor([0, 2, 2]))
    assert joined.tolist() == [1, 3, 4, 2, -1, -2] and offsets.tolist() == [0, 3, 4]


def test_empty_batches():
    x, none = torch.zeros(0, 4), tensor([0])
    assert tx.context_window(x, -1, 3, offsets=none).shape == (0, 12)
    assert tx.context_window(x[None], -1, 3, lengths=none).shape == (1, 0, 12)
    assert tx.sequence_expand(x, none).shape == (0, 4)
    assert tx.sequence_concat(x, none, x, none)[0].shape == (0, 4)
    assert tx.circular_conv1d(x, x[:, :3]).shape == (0, 4)
    assert tx.maxout(x, 2).shape == (0, 2)
    assert tx.spatial_pyramid_pool2d(x.view(0, 1, 2, 2), 2).shape == (0, 5)
    assert tx.selective_linear(x, IDS[:0], torch.ones(3, 4)).shape == (0, 2)


@pytest.mark.parametrize("mode", ["max", "mean"])
def test_pyramids_of_small_images(mode):
    for height, width in product(range(1, 19), (1, 9)):
        x = -torch.rand(1, 2, height, width)  # below what padding with zeros would give
        pooled = tx.nn.SpatialPyramidPool2d(4, mode)(x)
        assert_close(pooled, naive.spatial_pyramid_pool2d(x, 4, mode))


def test_maxout_on_the_last_axis():
    assert tx.nn.Maxout(2, -1)(tensor([[[1, 5, 4, 2]]])).tolist() == [[[5, 4]]]


def test_selective_linear_is_linear_over_several_chunks(device):
    dense = torch.nn.Linear(128, 50, device=device, dtype=torch.float64)
    layer = tx.nn.SelectiveLinear(128, 50, device=device, dtype=torch.float64)
    layer.load_state_dict(dense.state_dict())
    x = torch.randn(3, 50, 128, device=device, dtype=torch.float64, requires_grad=True)
    ids = torch.randint(49, (3, 50, 40), device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x, ids.int())
    assert max(t.numel() for t in saved) <= x.numel()
    expected, grad = dense(x).gather(-1, ids), torch.randn_like(y)
    assert_close(y, expected)
    assert_close(
        torch.autograd.grad(y, [x, *layer.parameters()], grad),
        torch.autograd.grad(expected, [x, *dense.parameters()], grad),
    )
    assert_close(layer(x), dense(x))


def test_selective_linear_under_autocast_and_with_mapped_ids():
    layer, x = tx.nn.SelectiveLinear(4, 3), torch.randn(5, 4)
    assert_close(torch.vmap(layer)(x, IDS), layer(x, IDS))
    with torch.autocast("cpu"):
        y = layer(x, IDS)
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert layer.bias.grad.tolist() == [3, 3, 3]


X, W = torch.ones(5, 4), torch.ones(3, 4)
TAKES_OFFSETS = {
    "context_window": lambda offsets: tx.context_window(X, 0, 1, offsets=offsets),
    "sequence_expand": lambda offsets: tx.sequence_expand(W, offsets, tokens=5),
    "sequence_concat": lambda offsets: tx.sequence_concat(X, OFFSETS, X, offsets),
}


@pytest.mark.parametrize("name", TAKES_OFFSETS)
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (tensor([1, 2, 3, 5]), "must rise from 0 to at most 5, got 1 then 2 at index 0"),
        (tensor([0, 3, 2, 5], dtype=torch.uint8), "got 3 then 2 at index 1"),
        (tensor([0, -1, 2, 5]), "got 0 then -1 at index 0"),
        (tensor([0, 2, 3, 6]), "got 3 then 6 at index 2"),
        (tensor([[0, 2], [3, 5]]), r"\(batch \+ 1,\).*\(2, 2\)"),
        (tensor([0.0, 2, 3, 5]), "must be an integer tensor, got torch.float32"),
        ([0, 2, 3, 5], "must be an integer tensor, got list"),
    ],
)
def test_bad_offsets(name, offsets, message):
    with pytest.raises((RuntimeError, TypeError), match=f"{name}: .*{message}"):
        TAKES_OFFSETS[name](offsets)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tx.context_window(X[None], 0, 0), "size must be at least 1, got 0"),
        (lambda: tx.context_window(X, 0, 1), r"got \(5, 4\) without offsets"),
        (lambda: tx.context_window(X, 0, 1, offsets=tensor([2])), "must rise from 0"),
        (lambda: tx.context_window(X, 0, 1, lengths=OFFSETS, offsets=OFFSETS), "got both"),
        (lambda: tx.context_window(X[None], -1, 3, padding=W), r"shape \(2, 4\).*got \(3, 4\)"),
        (lambda: tx.context_window(X[None], 0, 1, lengths=tensor([6])), "0 and 5, got 6"),
        (lambda: tx.context_window(X[None], 0, 1, lengths=OFFSETS), r"\(1,\), got \(4,\)"),
        (lambda: tx.nn.ContextWindow(3, 0, 1)(X[None]), r"\(\.\.\., 3\), got \(1, 5, 4\)"),
        (lambda: tx.sequence_expand(X, OFFSETS), r"got \(5, 4\) and \(4,\)"),
        (lambda: tx.sequence_concat(X, OFFSETS, X, OFFSETS[:2]), "sequences, got 3 and 1"),
        (lambda: tx.sequence_concat(X, OFFSETS, X.double(), OFFSETS), "of torch.float64"),
        (lambda: tx.circular_conv1d(X, X), r"odd taps, got \(5, 4\) and \(5, 4\)"),
        (lambda: tx.circular_conv1d(X, W[:, :3]), r"got \(5, 4\) and \(3, 3\)"),
        (lambda: tx.maxout(X, 3), r"divides axis 1, got 3 and shape \(5, 4\)"),
        (lambda: tx.spatial_pyramid_pool2d(X, 1), r"got \(5, 4\)"),
        (lambda: tx.nn.SpatialPyramidPool2d(2, "min"), "got 2 and 'min'"),
        (lambda: tx.selective_linear(X, IDS, W[:2]), r"0 and 1, .*got 2 at index \(0, 1\)"),
        (lambda: tx.selective_linear(X, IDS, W, ignore_index=-1), "got -100 at index"),
        (lambda: tx.selective_linear(X, IDS.float(), W), "integer tensor, got torch.float32"),
        (lambda: tx.selective_linear(X, IDS[:4], W), r"got \(5, 4\), \(4, 2\), \(3, 4\)"),
        (lambda: tx.selective_linear(X, IDS, W.double()), "must have one type"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=rf"^\w+: .*{message}"):
        call()


def test_a_compiled_graph_still_checks_offsets():
    compiled = torch.compile(TAKES_OFFSETS["context_window"], fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="context_window: offsets must rise"):
        compiled(tensor([0, 3, 2, 5]))
