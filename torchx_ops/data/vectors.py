"""Pretrained word vectors in the text format of GloVe and word2vec."""

import gzip
import warnings
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlparse

import numpy as np
import torch
from torch import Tensor

from torchx_ops.data.download import download_once


class Vectors:
    """`name` is a file, or one in the folder `cache`, or one to download there from `url`."""

    def __init__(
        self,
        name: str | Path,
        cache: str | Path | None = None,
        url: str | None = None,
        unk_init: Callable[[Tensor], Tensor] | None = None,
        max_vectors: int | None = None,
    ) -> None:
        self.unk_init = unk_init or Tensor.zero_
        with _opened(Path(name), Path(cache or ".vector_cache"), url) as lines:
            self.itos, self.vectors = _parse(name, lines, max_vectors)
        self.stoi = {word: index for index, word in enumerate(self.itos)}
        self.dim = self.vectors.shape[1]

    def __len__(self) -> int:
        return len(self.itos)

    def __contains__(self, token: object) -> bool:
        return token in self.stoi

    def __getitem__(self, token: str) -> Tensor:
        return (
            self.vectors[self.stoi[token]]
            if token in self
            else self.unk_init(torch.zeros(self.dim))
        )

    def get_vecs_by_tokens(
        self, tokens: str | Iterable[str], lower_case_backup: bool = False
    ) -> Tensor:
        """(tokens, dim), or (dim,) for one token."""
        if isinstance(tokens, str):
            return self.get_vecs_by_tokens([tokens], lower_case_backup)[0]
        rows = [self[x.lower() if lower_case_backup and x not in self else x] for x in tokens]
        return torch.stack(rows) if rows else torch.zeros(0, self.dim)


class GloVe(Vectors):
    """The vectors of Pennington, Socher and Manning (EMNLP 2014)."""

    url: ClassVar = {
        "42B": "https://nlp.stanford.edu/data/glove.42B.300d.zip",
        "840B": "https://nlp.stanford.edu/data/glove.840B.300d.zip",
        "twitter.27B": "https://nlp.stanford.edu/data/glove.twitter.27B.zip",
        "6B": "https://nlp.stanford.edu/data/glove.6B.zip",
    }
    _DIMS: ClassVar = {
        "42B": [300],
        "840B": [300],
        "twitter.27B": [25, 50, 100, 200],
        "6B": [50, 100, 200, 300],
    }

    def __init__(self, name: str = "840B", dim: int | str = 300, **options: Any) -> None:
        if int(dim) not in self._DIMS.get(name, ()):
            raise ValueError(
                f"GloVe: the names and their dims are {self._DIMS}, got {name!r} and {dim}"
            )
        super().__init__(f"glove.{name}.{dim}d.txt", url=self.url[name], **options)


@contextmanager
def _opened(name: Path, cache: Path, url: str | None) -> Iterator[Iterable[bytes]]:
    path = name if name.is_file() else cache / name
    if not path.is_file():
        if url is None:
            raise RuntimeError(f"no vectors found at {path}")
        path = download_once(url, cache / Path(urlparse(url).path).name)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            if name.as_posix() not in archive.namelist():
                raise RuntimeError(f"no vectors named {name} in {path}")
            with archive.open(name.as_posix()) as file:
                yield file
    else:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield file


def _parse(name: object, lines: Iterable[bytes], limit: int | None) -> tuple[list[str], Tensor]:
    """A word ends at the first ASCII space, so it may hold other whitespace."""
    words: list[str] = []
    values, dim = array("f"), 0
    for number, line in enumerate(lines, 1):
        word, _, rest = line.rstrip().partition(b" ")
        count = rest.count(b" ") + bool(rest)
        if not line.strip() or (count == 1 and not words):  # word2vec's header
            continue
        dim = dim or count
        try:
            row = np.array(rest.split(b" "), np.float64).astype(np.float32)
        except ValueError:
            row = np.empty(0, np.float32)
        if len(row) != dim or not dim:
            raise RuntimeError(
                f"{name}, line {number}: needs a word and {dim} numbers, got {line[:60]!r}"
            )
        try:
            words.append(word.decode("utf-8-sig" if number == 1 else "utf-8"))
        except UnicodeDecodeError:
            warnings.warn(f"{name}: passing over words that are not UTF-8", stacklevel=3)
            continue
        values.frombytes(row.tobytes())
        if len(words) == limit:
            break
    if not words:
        raise RuntimeError(f"no vectors found in {name}")
    return words, torch.frombuffer(values, dtype=torch.float32).view(-1, dim)
