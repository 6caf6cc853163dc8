"""Fused PyTorch operators for sequence models that never compute on padding."""

from torchx_ops import data, models, nn
from torchx_ops.drop_in.accelerate import accelerate, acceleration_report
from torchx_ops.drop_in.hugging_face import register_transformers
from torchx_ops.ops.attention import attention
from torchx_ops.ops.cmul import cmul
from torchx_ops.ops.crf import crf_decode, crf_log_likelihood, crf_marginals
from torchx_ops.ops.dropout import dropout
from torchx_ops.ops.dropout_add_layer_norm import dropout_add_layer_norm
from torchx_ops.ops.histogram import histogram
from torchx_ops.ops.lstm_cell import lstm_cell
from torchx_ops.ops.masked_softmax import masked_softmax
from torchx_ops.ops.pad import pad
from torchx_ops.ops.rope import rope
from torchx_ops.ops.sequence_pool import sequence_pool
from torchx_ops.ops.varlen_attention import varlen_attention

__version__ = "0.1.0"
__all__ = [
    "accelerate",
    "acceleration_report",
    "attention",
    "cmul",
    "crf_decode",
    "crf_log_likelihood",
    "crf_marginals",
    "data",
    "dropout",
    "dropout_add_layer_norm",
    "histogram",
    "lstm_cell",
    "masked_softmax",
    "models",
    "nn",
    "pad",
    "register_transformers",
    "rope",
    "sequence_pool",
    "varlen_attention",
]
