from torch import Tensor, nn

from torchx_ops.ops.masked_softmax import masked_softmax


class MaskedSoftmax(nn.Module):
    """`torchx_ops.masked_softmax` as a module."""

    def __init__(self, *, scale: float = 1.0, is_causal: bool = False) -> None:
        super().__init__()
        self.scale = scale
        self.is_causal = is_causal

    def forward(self, scores: Tensor, mask: Tensor | None = None) -> Tensor:
        return masked_softmax(scores, mask, scale=self.scale, is_causal=self.is_causal)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, is_causal={self.is_causal}"
