from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchx_ops.models.language_model import LanguageModel
from torchx_ops.nn.plain import run_linear
from torchx_ops.nn.rotary_embedding import RotaryEmbedding
from torchx_ops.ops.attention import attention
from torchx_ops.ops.dropout_add_layer_norm import dropout_add_layer_norm


@dataclass
class KeyValueCache:
    room: int  # the most positions that it will hold
    length: int = 0
    stored: dict[nn.Module, Tensor] = field(default_factory=dict)

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """The layer's keys and values so far. The caller advances `length` after the last layer."""
        end = self.length + key.shape[2]
        old = self.stored.get(layer)
        if old is None or old.shape[3] < end:
            self.stored[layer] = key.new_empty(
                2, *key.shape[:2], min(2 * end + 64, self.room), key.shape[3]
            )
            if old is not None:
                self.stored[layer][:, :, :, : self.length] = old[:, :, :, : self.length]
        both = self.stored[layer][:, :, :, :end]
        both[0, :, :, self.length :], both[1, :, :, self.length :] = key, value
        return both.unbind()


class GPT(LanguageModel):
    """A causal transformer of pre-norm blocks with GELU. `positions` is "learned" or "rotary"."""

    def __init__(
        self,
        vocab_size: int,
        *,
        width: int,
        layers: int,
        heads: int,
        max_length: int,
        dropout: float = 0.0,
        positions: str = "learned",
    ) -> None:
        super().__init__()
        if positions not in ("learned", "rotary"):
            raise ValueError(f"GPT: positions must be 'learned' or 'rotary', got {positions!r}")
        if min(layers, heads) < 1 or width % heads:
            raise ValueError(
                f"GPT: needs a layer, and heads that divide the width, got {layers} layers, "
                f"{heads} heads and width {width}"
            )
        self.max_length, self.p = max_length, dropout
        self.words = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(max_length, width) if positions == "learned" else None
        self.blocks = nn.ModuleList(
            Block(width, heads, dropout, positions == "rotary") for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size)
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                # Those that add to the residual stream are smaller, so that depth does not grow it.
                adds = name.endswith(("output.weight", "contract.weight"))
                nn.init.normal_(weight, std=0.02 / (2 * layers) ** 0.5 if adds else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def forward(self, tokens: Tensor) -> Tensor:
        return run_linear(self.head, self._encode(tokens, None))

    def next_logits(
        self, tokens: Tensor, cache: KeyValueCache | None
    ) -> tuple[Tensor, KeyValueCache]:
        cache = cache or KeyValueCache(int(self.max_length))
        logits = run_linear(self.head, self._encode(tokens, cache)[:, -1])
        cache.length += tokens.shape[1]
        return logits, cache

    def _encode(self, tokens: Tensor, cache: KeyValueCache | None) -> Tensor:
        offset = 0 if cache is None else cache.length
        if tokens.dim() != 2 or offset + tokens.shape[1] > self.max_length:
            raise RuntimeError(
                f"GPT: tokens must be (batch, at most {self.max_length - offset}), got "
                f"{tuple(tokens.shape)}"
            )
        x = self.words(tokens)
        if self.positions is not None:
            x = x + self.positions(torch.arange(offset, offset + tokens.shape[1], device=x.device))
        # Each norm is fused with the dropout and the sum before it.
        change, x = x, x.new_zeros(()).expand_as(x)
        for block in self.blocks:
            change, x = block(change, x, cache)
        return _add_norm(self.norm, change, x, self.p * self.training)[0]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, p: float, rotary: bool) -> None:
        super().__init__()
        self.heads, self.p = heads, p
        self.attention_norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.output = nn.Linear(width, width)
        self.rotary = RotaryEmbedding(width // heads // 2 * 2) if rotary else None
        self.feed_forward_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)

    def forward(
        self, change: Tensor, x: Tensor, cache: KeyValueCache | None
    ) -> tuple[Tensor, Tensor]:
        """The residual stream is x + dropout(change), before the block and after it."""
        p = self.p * self.training
        normal, x = _add_norm(self.attention_norm, change, x, p)
        shape = (*normal.shape[:2], self.heads, normal.shape[2] // self.heads)
        query, key, value = (
            run_linear(layer, normal).view(shape).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        if self.rotary is not None:
            offset = 0 if cache is None else cache.length
            query, key = self.rotary(query, offset), self.rotary(key, offset)
        if cache is not None:
            key, value = cache.extend(self, key, value)
        heads = attention(query, key, value, None, p, True, causal_align="bottom_right")
        change = run_linear(self.output, heads.transpose(1, 2).flatten(2))
        normal, x = _add_norm(self.feed_forward_norm, change, x, p)
        return run_linear(self.contract, F.gelu(run_linear(self.expand, normal))), x


def _add_norm(norm: nn.LayerNorm, change: Tensor, x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    return dropout_add_layer_norm(
        change, x, norm.weight, norm.bias, p=p, eps=norm.eps, return_sum=True
    )
