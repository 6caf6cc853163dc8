"""With the kernel on for every size and processor."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torchx_ops as tx
from tests.ops.harness import KernelCalls, assert_accurate, threads
from torchx_ops.check.accuracy import leaves, outputs_and_gradients
from torchx_ops.check.cases.linear import layer
from torchx_ops.ops import linear

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


@pytest.mark.kernel
def test_known_values():
    x, weight, bias = tensor([1.0, 2.0]), tensor([[3.0, 4.0], [-5.0, 1.0]]), tensor([0.5, 2.0])
    assert tx.linear(x, weight, bias).tolist() == [11.5, -1.0]
    assert tx.linear(x, weight, bias, activation="relu").tolist() == [11.5, 0.0]
    assert_close(tx.linear(x, weight, bias, activation="gelu"), tensor([11.5, -0.15865525]))


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "sizes", [((1,), 700, 300), ((9,), 5000, 64), ((70,), 5001, 33), ((4000,), 31, 17)]
)
def test_threads_share_rows_columns_and_depth(sizes, transposed, dtype):
    case = layer("shared", *sizes, "silu", transposed=transposed)
    inputs = case.inputs(dtype, "cpu")
    with threads(6):
        assert_accurate(case, inputs, outputs_and_gradients(case, inputs))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_and_their_derivatives(activation):
    ours = partial(tx.linear, activation=activation)
    inputs = leaves([randn(shape).double() for shape in ((2, 3, 4), (5, 4), (5,))])
    with KernelCalls() as mode:
        assert_close(ours(*inputs), ACTIVATIONS[activation](F.linear(*inputs)))
    assert len(mode.calls) == 1
    assert torch.autograd.gradcheck(ours, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, inputs)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(outputs_and_gradients(compiled, inputs), outputs_and_gradients(ours, inputs))


def test_a_transposed_weight_gets_a_gradient_that_needs_no_copy():
    grad, x, weight = randn(2, 5), randn(2, 4), randn(4, 5).t()
    assert linear.BACKWARD(grad, x, weight, False, True, True)[1].stride() == weight.stride()
    torch.library.opcheck(linear.BACKWARD.overload, (grad, x, weight, False, True, True))


@pytest.mark.kernel
@pytest.mark.parametrize("rows", [5, 131])
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("low_input", [False, True])
def test_autocast_has_torchs_types_and_at_most_twice_its_error(rows, low, low_input):
    inputs = [randn(rows, 1701).to(low if low_input else torch.float32), randn(70, 1701), randn(70)]

    def torchs(*operands):
        return F.silu(F.linear(*operands))

    exact = outputs_and_gradients(torchs, [x.double() for x in inputs])
    with torch.autocast("cpu", low):
        actual = outputs_and_gradients(partial(tx.linear, activation="silu"), inputs)
        expected = outputs_and_gradients(torchs, inputs)
    for ours, theirs, truth in zip(actual, expected, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - truth).abs().max() <= 2 * (theirs - truth).abs().max()


def test_what_torch_does_differently_stays_with_it():
    x, weight = randn(4, 4), randn(4, 4)
    with KernelCalls() as mode:
        with FlopCounterMode(display=False) as counter:
            tx.linear(x, weight)
        tx.linear(x, weight.to_sparse())
        tx.linear(x.long(), weight.long())
        tx.linear(x, weight, randn(4, 1))
        tx.linear(x, weight[0])
        torch.vmap(tx.linear, (0, None))(x, weight)
    assert counter.get_total_flops() == 128 and not mode.calls


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ((randn(2, 3), randn(4, 5)), r"weight must have shape \(4, 3\), got \(4, 5\)"),
        ((randn(3), randn(4, 3).double()), "weight must be float32, got float64"),
        ((randn(3), randn(4, 3), randn(4).half()), "bias must be float32, got float16"),
        ((randn(()), randn(4, 1)), r"needs x of shape \(\.\.\., in\)"),
    ],
)
def test_bad_operands_are_refused(operands, message):
    with pytest.raises(RuntimeError, match=f"linear: {message}"):
        tx.linear(*operands)


def test_unknown_activations_are_refused():
    with pytest.raises(ValueError, match=r"linear: activation must be one of .*, got 'swish'"):
        tx.linear(randn(3), randn(4, 3), activation="swish")
    with pytest.raises(RuntimeError, match="linear: got an unknown activation, 9"):
        torch.ops.torchx_ops.linear(randn(3), randn(4, 3), None, 9, False, False)
