from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchx_ops import _text


class Vocab:
    """Numbers tokens by their place in a list. As in torchtext, every mistake is a RuntimeError."""

    def __init__(self, tokens: Iterable[str] = (), default_index: int | None = None) -> None:
        self._tokens: list[str] = []
        self._indices: dict[str, int] = {}
        self._default = default_index
        self._encoder: _text.Encoder | None = None
        for token in tokens:
            self.append_token(token)

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._indices

    def __getitem__(self, token: str) -> int:
        index = self._indices.get(token, self._default)
        if index is None:
            raise RuntimeError(f"Vocab: {token!r} is not a token, and no default index is set")
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tokens, self._default)

    def lookup_indices(self, tokens: Iterable[str]) -> list[int]:
        if isinstance(tokens, str):
            raise TypeError(f"Vocab: needs a list of tokens, got the string {tokens!r}")
        find, default = self._indices.get, self._default
        return (
            [self[token] for token in tokens]
            if default is None
            else [find(token, default) for token in tokens]
        )

    __call__ = forward = lookup_indices

    def lookup_token(self, index: int) -> str:
        if not 0 <= index < len(self):
            raise RuntimeError(f"Vocab: an index must be from 0 to {len(self) - 1}, got {index}")
        return self._tokens[index]

    def lookup_tokens(self, indices: Iterable[int]) -> list[str]:
        return [self.lookup_token(index) for index in indices]

    def set_default_index(self, index: int | None) -> None:
        self._default = index

    def get_default_index(self) -> int | None:
        return self._default

    def insert_token(self, token: str, index: int) -> None:
        if not 0 <= index <= len(self):
            raise RuntimeError(f"Vocab: a new index must be from 0 to {len(self)}, got {index}")
        if token in self:
            raise RuntimeError(f"Vocab: {token!r} is a token already, at index {self[token]}")
        self._tokens.insert(index, token)
        self._indices.update(zip(self._tokens[index:], range(index, len(self)), strict=True))
        self._encoder = None

    def append_token(self, token: str) -> None:
        self.insert_token(token, len(self))

    def get_stoi(self) -> dict[str, int]:
        return dict(self._indices)

    def get_itos(self) -> list[str]:
        return list(self._tokens)

    def encoder(self) -> _text.Encoder:
        """The compiled table, which is made on first use."""
        self._encoder = self._encoder or _text.Encoder(self._tokens)
        return self._encoder


def vocab(
    ordered_dict: Mapping[str, int],
    min_freq: int = 1,
    specials: Sequence[str] | None = None,
    special_first: bool = True,
) -> Vocab:
    """From the counts of tokens, in their order."""
    specials = list(specials or ())
    tokens = [token for token, n in ordered_dict.items() if n >= min_freq and token not in specials]
    return Vocab(specials + tokens if special_first else tokens + specials)


def by_falling_count(counts: Mapping[str, int], limit: int | None = None) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:limit])


def build_vocab_from_iterator(
    iterator: Iterable[Iterable[str]],
    min_freq: int = 1,
    specials: Sequence[str] | None = None,
    special_first: bool = True,
    max_tokens: int | None = None,
) -> Vocab:
    """Orders tokens by falling count, and then as strings. `max_tokens` includes the specials."""
    limit = None if max_tokens is None else max_tokens - len(specials or ())
    if limit is not None and limit <= 0:
        raise ValueError(f"max_tokens must be more than the number of specials, got {max_tokens}")
    counts: Counter[str] = Counter()
    for tokens in iterator:
        counts.update(tokens)
    return vocab(by_falling_count(counts, limit), min_freq, specials, special_first)
