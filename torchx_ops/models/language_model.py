import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class LanguageModel(nn.Module):
    """`forward(tokens)` turns (batch, length) ids into (batch, length, vocab_size) logits."""

    max_length: float = math.inf  # the most tokens that the model can see

    def next_logits(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The logits after `tokens`, which follow those in the cache if any, and the new cache."""
        raise NotImplementedError

    @torch.no_grad()
    def generate(
        self,
        tokens: Tensor,
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        use_cache: bool = True,
        banned: Sequence[int] = (),
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The (batch, length) prompts and new tokens, with dropout off. Temperature 0 is greedy."""
        if tokens.dim() != 2 or tokens.shape[1] == 0 or max_new_tokens < 0:
            raise ValueError(
                f"generate: needs (batch, length) tokens with a length above 0, and a count of new "
                f"ones, got {tuple(tokens.shape)} and {max_new_tokens}"
            )
        _check_sampling(temperature, top_k, top_p)
        result = torch.cat([tokens, tokens.new_zeros(len(tokens), max_new_tokens)], 1)
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            cache = None
            for end in range(tokens.shape[1], result.shape[1]):
                # Once the window moves, all that was cached depends on tokens that have left it.
                start = int(max(end - self.max_length, 0))
                if start or not use_cache:
                    cache = None
                logits, cache = self.next_logits(
                    result[:, start if cache is None else end - 1 : end], cache
                )
                if banned:
                    logits[:, banned] = -math.inf
                result[:, end] = sample(logits, temperature, top_k, top_p, generator)
        finally:
            for module, mode in modes.items():
                module.training = mode
        return result


def _check_sampling(temperature: float, top_k: int | None, top_p: float | None) -> None:
    if not (
        0 <= temperature < math.inf
        and (top_k is None or top_k > 0)
        and (top_p is None or 0 < top_p <= 1)
    ):
        raise ValueError(
            f"needs temperature >= 0, top_k >= 1 and 0 < top_p <= 1, got {temperature}, "
            f"{top_k} and {top_p}"
        )


def sample(
    logits: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws for each row from the fewest of the `top_k` tokens that hold `top_p` of their mass."""
    _check_sampling(temperature, top_k, top_p)
    if temperature == 0:
        return logits.argmax(-1)
    ids = None
    if top_k or top_p:
        logits, ids = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    logits = logits.float()
    chances = (
        (logits - logits.amax(-1, keepdim=True)) / min(max(temperature, 1e-30), 1e30)
    ).softmax(-1)
    if top_p:
        chances = chances.masked_fill(chances.cumsum(-1) - chances >= max(top_p, 1e-30), 0)
    drawn = torch.multinomial(chances, 1, generator=generator)
    return (drawn if ids is None else ids.gather(-1, drawn)).squeeze(-1)
