from array import array
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset


class TokenDataset(Dataset[tuple[Tensor, int]]):
    """(token ids, label) for each text. All ids are held in one array."""

    def __init__(self, texts: Iterable[Sequence[int]], labels: Sequence[int]) -> None:
        ids, self._offsets = array("i"), array("q", [0])
        for text in texts:
            ids.extend(text)
            self._offsets.append(len(ids))
        if len(labels) != len(self):
            raise ValueError(f"TokenDataset: got {len(self)} texts and {len(labels)} labels")
        self._ids = torch.from_numpy(np.asarray(ids))
        self._labels = labels

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        index = range(len(self))[index]
        return self._ids[self._offsets[index] : self._offsets[index + 1]], self._labels[index]


def pad_batch(samples: Sequence[tuple[Tensor, int]]) -> tuple[Tensor, Tensor, Tensor]:
    """A DataLoader's `collate_fn`: (tokens padded to the longest, lengths, labels)."""
    texts, labels = zip(*samples, strict=True)
    tokens = pad_sequence(list(texts), batch_first=True).long()
    return tokens, torch.tensor([len(text) for text in texts]), torch.tensor(labels)
