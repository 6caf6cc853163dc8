"""GPT with learned positions in plain PyTorch: what it is tested against, and timed beside."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class PlainGPT(nn.Module):
    """Shares the weights of `model`, and calls none of this package's kernels."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        model = self.model
        p = model.p if model.training else 0.0
        x = F.dropout(model.words(tokens) + model.positions.weight[: tokens.shape[1]], p)
        for block in model.blocks:
            normal = block.attention_norm(x)
            operands = (
                layer(normal).unflatten(-1, (block.heads, -1)).transpose(1, 2)
                for layer in (block.query, block.key, block.value)
            )
            heads = F.scaled_dot_product_attention(*operands, dropout_p=p, is_causal=True)
            x = x + F.dropout(block.output(heads.transpose(1, 2).flatten(2)), p)
            x = x + F.dropout(block.contract(F.gelu(block.expand(block.feed_forward_norm(x)))), p)
        return model.head(model.norm(x))
