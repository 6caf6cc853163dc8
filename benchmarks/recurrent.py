from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torchx_ops as tx
from benchmarks.workload import OURS, Contender, Workload, imdb_lengths
from torchx_ops.ops.lengths import real_positions


def twins(kind: str, *sizes: int) -> tuple[nn.Module, nn.Module]:
    ours, theirs = (getattr(package, kind)(*sizes) for package in (tx.nn, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def gradients(
    module: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor
) -> Contender:
    """Those of the input and of the parameters."""
    inputs = [x.detach().requires_grad_(), *module.parameters()]
    return lambda p: torch.autograd.grad(run(inputs[0]), inputs, grad)[:5]


def flops(module: Any, tokens: int) -> float:
    return 6 * tokens * sum(weight.numel() for weight in module.parameters() if weight.dim() == 2)


def ragged(kind: str, targets: Sequence[float] = (3, 3)) -> Workload:
    (ours, theirs), lengths = twins(kind, 128, 128), imdb_lengths(64)
    x, grad = torch.randn(2, 512, 64, 128)
    grad = grad * real_positions(lengths.to(x.device), 512).T[..., None]

    def packed(x: Tensor) -> Tensor:
        return pad_packed_sequence(
            theirs(pack_padded_sequence(x, lengths, enforce_sorted=False))[0]
        )[0]

    contenders = {
        OURS: gradients(ours, lambda x: ours(x, lengths=lengths)[0], x, grad),
        "padded": gradients(theirs, lambda x: theirs(x)[0], x, grad),
        "packed": gradients(theirs, packed, x, grad),
    }
    return Workload(
        contenders,
        flops=flops(ours, int(lengths.sum())),
        targets=dict(zip(("padded", "packed"), targets, strict=True)),
    )


def dense(
    kind: str, batch: int, steps: int, hidden: int, target: float = 1, last_step: bool = False
) -> Workload:
    x, grad = torch.randn(2, steps, batch, hidden)
    chosen = -1 if last_step else ...
    modules = dict(zip((OURS, f"nn.{kind}"), twins(kind, hidden, hidden), strict=True))
    contenders = {
        name: gradients(m, lambda x, m=m: m(x)[0][chosen], x, grad[chosen])
        for name, m in modules.items()
    }
    return Workload(
        contenders, flops=flops(modules[OURS], batch * steps), targets={f"nn.{kind}": target}
    )


def peepholes() -> Workload:
    """They are 0, so that the results can be compared. That saves no work."""
    ours, plain = tx.nn.LSTM(128, 128, peephole=True), tx.nn.LSTM(128, 128)
    ours.load_state_dict({**plain.state_dict(), "weight_peephole_l0": torch.zeros(3, 128)})
    x, grad = torch.randn(2, 512, 64, 128)
    modules = {OURS: ours, "our plain LSTM": plain}
    contenders = {
        name: gradients(m, lambda x, m=m: m(x)[0], x, grad) for name, m in modules.items()
    }
    return Workload(contenders, flops=flops(plain, 512 * 64), targets={"our plain LSTM": 0.9})


def cell(kind: str, batch: int, hidden: int, target: float = 1) -> Workload:
    x, grad, h, c = torch.randn(4, batch, hidden)
    h, c = h.requires_grad_(), c.requires_grad_()

    def contender(module: nn.Module) -> Contender:
        inputs = [x.detach().requires_grad_(), h, *module.parameters()]
        if kind == "GRUCell":
            return lambda p: torch.autograd.grad(module(inputs[0], h), inputs, grad)
        return lambda p: torch.autograd.grad(module(inputs[0], (h, c)), [*inputs, c], (grad, grad))

    modules = dict(zip((OURS, f"nn.{kind}"), twins(kind, hidden, hidden), strict=True))
    contenders = {name: contender(module) for name, module in modules.items()}
    return Workload(contenders, flops=flops(modules[OURS], batch), targets={f"nn.{kind}": target})


WORKLOADS = {
    "LSTM 64x512x128, IMDB lengths": partial(ragged, "LSTM"),
    "GRU 64x512x128, IMDB lengths": partial(ragged, "GRU"),
    "LSTM 64x512x128": partial(dense, "LSTM", 64, 512, 128, 1.5),
    "LSTM 64x512x128, loss on the last step": partial(dense, "LSTM", 64, 512, 128, 1.5, True),
    "LSTM 64x512x128, peepholes": peepholes,
    "GRU 64x512x128": partial(dense, "GRU", 64, 512, 128, 2.5),
    "RNN 64x512x128": partial(dense, "RNN", 64, 512, 128),
    "LSTM 64x100x512": partial(dense, "LSTM", 64, 100, 512, 1.1),
    "LSTM 1x100x512": partial(dense, "LSTM", 1, 100, 512, 1.1),
    "LSTM 1x512x128": partial(dense, "LSTM", 1, 512, 128, 1.1),
    "LSTMCell 64x128": partial(cell, "LSTMCell", 64, 128, 1.5),
    "GRUCell 64x128": partial(cell, "GRUCell", 64, 128),
}
