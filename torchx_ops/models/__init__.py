"""Ready-made models on the fused kernels."""

from torchx_ops.models.transformer_classifier import TransformerClassifier

__all__ = ["TransformerClassifier"]
