"""Noise-contrastive estimation: tells the true classes from a few drawn ones."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torchx_ops as tx

IGNORED = -100


def nce_loss(
    x: Tensor,
    targets: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    draws: int = 10,
    noise: Tensor | None = None,
    sample_weight: Tensor | None = None,
    log_score: Callable[[Tensor], Tensor] = F.logsigmoid,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The loss for each row of x. Targets are (batch, true ids), filled up with `IGNORED`.

    Each row draws its own ids from the (classes,) distribution `noise`, which is uniform if None.
    A class scores the sigmoid of its logit; with `log_score=torch.clone` it scores the exponential.
    """
    if noise is None:
        noise = torch.full((len(weight),), 1 / len(weight), dtype=x.dtype, device=x.device)
    drawn = torch.multinomial(noise, len(x) * draws, replacement=True, generator=generator)
    ids = torch.cat([targets, drawn.view(len(x), draws)], 1)
    scores = log_score(tx.selective_linear(x, ids, weight, bias, ignore_index=IGNORED))
    # The log odds that an id came from the data and not from the noise.
    odds = scores - (draws * noise[ids.clamp(min=0)]).log()
    true, false = odds.split([targets.shape[1], draws], 1)
    loss = -F.logsigmoid(true).where(targets != IGNORED, 0).sum(1) - F.logsigmoid(-false).sum(1)
    return loss if sample_weight is None else sample_weight * loss
