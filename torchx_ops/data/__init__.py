"""From text files to padded batches."""

from torchx_ops.data.batching import TokenDataset, pad_batch
from torchx_ops.data.tokenizer import basic_english
from torchx_ops.data.vocabulary import Vocabulary

__all__ = ["TokenDataset", "Vocabulary", "basic_english", "pad_batch"]
