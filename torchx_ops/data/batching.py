from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from torchx_ops.data.encoding import EncodedTexts


class TokenDataset(Dataset[tuple[Tensor, Tensor]]):
    """(token ids, label) for each text."""

    def __init__(self, texts: EncodedTexts, labels: Sequence[float] | Tensor) -> None:
        if len(labels) != len(texts):
            raise ValueError(f"TokenDataset: got {len(texts)} texts and {len(labels)} labels")
        self.texts, self.labels = texts, torch.as_tensor(labels)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.texts[index], self.labels[index]

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What `pad_batch` gives for these samples, in one step."""
        return *self.texts.padded(rows), self.labels[rows]


def pad_batch(
    samples: Sequence[tuple[Any, Any]], length: int | None = None, padding_value: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """A `collate_fn`: (tokens, lengths, labels), padded to `length` or to the longest text."""
    texts, labels = zip(*samples, strict=True)
    return *_joined(texts).padded(None, length, padding_value), torch.stack(
        [torch.as_tensor(x) for x in labels]
    )


def to_tensor(
    input: Sequence[Any], padding_value: int | None = None, dtype: torch.dtype = torch.long
) -> Tensor:
    """From a list of ids, or a list of such lists, which `padding_value` pads to their longest."""
    if not input or not isinstance(input[0], Sequence):
        return torch.tensor(input, dtype=torch.long)  # torchtext ignores dtype here
    if padding_value is None:
        return torch.tensor(input, dtype=dtype)
    return _joined(input).padded(padding_value=padding_value)[0].to(dtype)


def _joined(texts: Sequence[Any]) -> EncodedTexts:
    ids = torch.cat([torch.as_tensor(text, dtype=torch.int64) for text in texts])
    return EncodedTexts(ids, torch.tensor([len(text) for text in texts]))
