"""The training loop, and trained models on disk."""

from torchx_ops.training.inference import generate, predict

__all__ = ["generate", "predict"]
