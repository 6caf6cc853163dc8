"""Ready-made models on the fused kernels."""

from torchx_ops.models.lstm_classifier import LSTMClassifier
from torchx_ops.models.transformer_classifier import TransformerClassifier

__all__ = ["LSTMClassifier", "TransformerClassifier"]
