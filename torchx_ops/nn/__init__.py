"""Drop-in modules: torch's arguments, `state_dict` and results, on the fused kernels."""

from torchx_ops.nn.attention import MultiheadAttention
from torchx_ops.nn.masked_softmax import MaskedSoftmax
from torchx_ops.nn.transformer import TransformerEncoder, TransformerEncoderLayer

__all__ = ["MaskedSoftmax", "MultiheadAttention", "TransformerEncoder", "TransformerEncoderLayer"]
