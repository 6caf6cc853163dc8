"""From text files to padded batches, with torchtext's everyday names and results."""

from torchx_ops.data.batching import TokenDataset, pad_batch, to_tensor
from torchx_ops.data.encoding import EncodedTexts, count_tokens, encode
from torchx_ops.data.imdb import IMDB
from torchx_ops.data.subwords import Subwords
from torchx_ops.data.tokenizer import get_tokenizer
from torchx_ops.data.vectors import GloVe, Vectors
from torchx_ops.data.vocabulary import Vocab, build_vocab_from_iterator, vocab

__all__ = [
    "IMDB",
    "EncodedTexts",
    "GloVe",
    "Subwords",
    "TokenDataset",
    "Vectors",
    "Vocab",
    "build_vocab_from_iterator",
    "count_tokens",
    "encode",
    "get_tokenizer",
    "pad_batch",
    "to_tensor",
    "vocab",
]
