"""TransformerClassifier in plain PyTorch: what it is tested against, and timed beside."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchx_ops.models.transformer_classifier import TransformerClassifier
from torchx_ops.ops.lengths import real_positions


class PlainClassifier(nn.Module):
    """Shares the weights of `model`, and calls none of this package's kernels.

    It runs on the padded batch with a mask. If `packed`, it does the best that can be done by hand:
    linear layers on the real tokens only, and one attention call for each row.
    """

    def __init__(self, model: TransformerClassifier, *, packed: bool) -> None:
        super().__init__()
        self.model, self.packed = model, packed

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        model = self.model
        real = real_positions(lengths.to(tokens.device), tokens.shape[1])
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        sizes = lengths.tolist() if self.packed else []
        if self.packed:
            tokens, positions = tokens[real], positions[real]
        x = model.words(tokens) + model.positions(positions)
        for block in model.blocks:
            x = self._block(block, x, real, sizes)
        if self.packed:
            total = torch.stack([row.sum(0) for row in x.split(sizes)])
        else:
            total = (x * real.unsqueeze(-1)).sum(1)
        return model.head(total / real.sum(1, keepdim=True).clamp(min=1))

    def _block(self, block: Any, x: Tensor, real: Tensor, sizes: list[int]) -> Tensor:
        attention, p = block.attention, block.p if block.training else 0.0
        operands = [
            layer(x).unflatten(-1, (attention.heads, -1))
            for layer in (attention.query, attention.key, attention.value)
        ]
        if self.packed:
            rows = zip(*(operand[None].split(sizes, 1) for operand in operands), strict=True)
            heads = torch.cat([_attend(*row, None, p) for row in rows], 1)[0]
        else:
            heads = _attend(operands[0], operands[1], operands[2], real[:, None, None], p)
        y = block.attention_norm(x + attention.output(heads.flatten(-2)))
        hidden = block.expand(F.dropout(y, p)).relu_()
        return F.dropout(block.output_norm(y + block.contract(hidden)), p)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask, p).transpose(1, 2)
