import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchx_ops.data import Vocabulary, basic_english, imdb, pad_batch

OURS = "ours"

# Does the work once with the given dropout probability, and returns what can be checked.
Contender = Callable[[float], Sequence[Tensor]]


@dataclass(frozen=True)
class Workload:
    contenders: dict[str, Contender]  # OURS and its peers
    dropout: float = 0.0
    flops: float = 0  # useful work, for the share of the ceiling
    bytes: float = 0  # or what has to be read and written
    targets: dict[str, float] = field(default_factory=dict)  # speed-up wanted over each peer


def forward_backward(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> Contender:
    """`function(*inputs, p)` and the gradients of its inputs."""
    inputs = [x.detach().requires_grad_() for x in inputs]

    def run(p: float) -> Sequence[Tensor]:
        output = function(*inputs, p)
        return output, *torch.autograd.grad(output, inputs, grad)

    return run


@functools.cache
def _reviews() -> tuple[imdb.Reviews, Vocabulary]:
    train, _ = imdb.load("imdb-sample")
    return train, Vocabulary.build(map(basic_english, train.texts))


def imdb_batch(size: int) -> tuple[tuple[Tensor, Tensor, Tensor], int]:
    """Real (tokens, lengths, labels), cut at 512 tokens, and the vocabulary's size.

    The reviews lie at even quantiles of length, so the batch is a typical one whatever its size.
    """
    reviews, vocabulary = _reviews()
    ranked = sorted(zip(reviews.texts, reviews.labels, strict=True), key=lambda pair: len(pair[0]))
    chosen = [ranked[(2 * i + 1) * len(ranked) // (2 * size)] for i in range(size)]
    random.Random(0).shuffle(chosen)
    samples = [
        (torch.tensor(vocabulary(basic_english(text)[:512])), label) for text, label in chosen
    ]
    return pad_batch(samples), len(vocabulary)
