from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from torchx_ops.ops.crf import crf_decode, crf_log_likelihood, crf_marginals
from torchx_ops.ops.dtypes import accumulator

_REDUCTIONS = ("none", "sum", "mean", "token_mean")


class CRF(nn.Module):
    """A linear-chain conditional random field, with the API and `state_dict` of pytorch-crf.

    Emissions are (steps, batch, tags), or (batch, steps, tags) with `batch_first`. Tags and masks
    have the same first two axes. A masked step is skipped wherever it stands, whatever its tag.
    """

    def __init__(
        self,
        num_tags: int,
        batch_first: bool = False,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if num_tags <= 0:
            raise ValueError(f"CRF: num_tags must be above 0, got {num_tags}")
        super().__init__()
        self.num_tags, self.batch_first = num_tags, batch_first
        self.start_transitions, self.end_transitions, self.transitions = (
            nn.Parameter(torch.empty([num_tags] * axes, device=device, dtype=dtype))
            for axes in (1, 1, 2)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for scores in (self.start_transitions, self.end_transitions, self.transitions):
            nn.init.uniform_(scores, -0.1, 0.1)

    def forward(
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum"
    ) -> Tensor:
        """The log-likelihood of `tags`; negate it for a loss."""
        if reduction not in _REDUCTIONS:
            raise ValueError(f"CRF: reduction must be one of {_REDUCTIONS}, got {reduction!r}")
        emissions, tags, mask = self._batch_first(emissions, tags=tags, mask=mask)
        likelihoods = crf_log_likelihood(emissions, tags, *self._scores(), mask=mask)
        if reduction == "none":
            return likelihoods
        if reduction == "token_mean":
            steps = max(tags.numel(), 1) if mask is None else mask.count_nonzero().clamp(min=1)
            total = likelihoods.sum(dtype=accumulator(likelihoods.dtype))  # float16 would overflow
            return (total / steps).to(likelihoods.dtype)
        return likelihoods.sum() if reduction == "sum" else likelihoods.mean()

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """The most likely tags of each sequence's real steps."""
        emissions, mask = self._batch_first(emissions, mask=mask)
        best = crf_decode(emissions, *self._scores(), mask=mask).cpu()
        if mask is None:
            return best.tolist()
        pairs = zip(best.tolist(), (best >= 0).tolist(), strict=True)
        return [list(compress(tags, real)) for tags, real in pairs]

    def marginals(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """The probability of each tag at each step, in the emissions' shape; 0 at masked steps."""
        emissions, mask = self._batch_first(emissions, mask=mask)
        marginals = crf_marginals(emissions, *self._scores(), mask=mask)
        return marginals if self.batch_first else marginals.transpose(0, 1)

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}" + ", batch_first=True" * self.batch_first

    def _scores(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.transitions, self.start_transitions, self.end_transitions

    def _batch_first(self, emissions: Tensor, **others: Tensor | None) -> list[Any]:
        if emissions.dim() != 3 or emissions.shape[2] != self.num_tags:
            raise ValueError(
                f"CRF: emissions must have 3 axes, the last of size {self.num_tags}, "
                f"got {tuple(emissions.shape)}"
            )
        for name, other in others.items():
            if other is not None and other.shape != emissions.shape[:2]:
                raise ValueError(
                    f"CRF: {name} must have shape {tuple(emissions.shape[:2])}, "
                    f"got {tuple(other.shape)}"
                )
        tensors = (emissions, *others.values())
        return [x if x is None or self.batch_first else x.transpose(0, 1) for x in tensors]
