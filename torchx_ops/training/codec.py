"""A trained model's tokenizer and vocabulary."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from torchx_ops.data import (
    EncodedTexts,
    Subwords,
    Vocab,
    count_tokens,
    encode,
    get_tokenizer,
    vocab,
)
from torchx_ops.data.text_file import read_text
from torchx_ops.data.tokenizer import RULES
from torchx_ops.errors import InputError

UNKNOWN = "<unk>"
MAX_TOKENS = 30_000
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_REVERSIBLE = ("characters", "words")


def _normalized(texts: Iterable[str], tokenizer: Any) -> Iterable[str]:
    """So that accents, and for basic_english quotes, are the same however they were typed."""
    if getattr(tokenizer, "name", None) == "basic_english":
        texts = (text if text.isascii() else text.translate(_STRAIGHT_QUOTES) for text in texts)
    return (unicodedata.normalize("NFC", text) for text in texts)


def _pieces(text: str) -> list[str]:
    """A long text, cut after line ends into parts that threads can share."""
    return re.findall(r"(?s:.{1,8192})[^\n]*\n*", text)


@dataclass(frozen=True)
class Codec:
    tokenizer: Any
    vocabulary: Vocab | None  # subwords are their own

    @classmethod
    def fit(
        cls,
        tokenizer: str,
        texts: Sequence[str],
        word_list: Path | None = None,
        encoding: str = "utf-8",
    ) -> "Codec":
        """`tokenizer` is a rule or a file. Without a word list, the commonest tokens are known."""
        if tokenizer not in RULES:
            if not Path(tokenizer).is_file():
                raise InputError(
                    f"--tokenizer must be one of {', '.join(RULES)} or a tokenizer.json file, got "
                    f"{tokenizer!r}"
                )
            if word_list:
                raise InputError("--vocab does not go with a tokenizer file, which has its own")
            return cls(Subwords.from_file(tokenizer), None)
        split = get_tokenizer(tokenizer)
        if word_list:
            lines = _normalized(
                (line.strip(" \t") for line in read_text(word_list, encoding).split("\n")), split
            )
            tokens = list(dict.fromkeys(filter(None, lines)))
            if not tokens:
                raise InputError(f"{word_list}: the file is empty")
            if tokenizer in _REVERSIBLE:  # no line can hold these
                tokens += [" ", "\n"]
        else:
            # Words that occur once stand in for those that the model will meet only later.
            least = 1 if tokenizer == "characters" else 2
            tokens = [
                token
                for token, n in count_tokens(_normalized(texts, split), split).items()
                if n >= least
            ][: MAX_TOKENS - 1]
        vocabulary = vocab(dict.fromkeys(tokens, 1), specials=[UNKNOWN])
        vocabulary.set_default_index(0)
        return cls(split, vocabulary)

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Codec":
        if description["tokenizer"] == "subwords":
            return cls(Subwords(description["subwords"]), None)
        return cls(get_tokenizer(description["tokenizer"]), Vocab(description["vocabulary"], 0))

    def describe(self) -> dict[str, Any]:
        if self.vocabulary is None:
            return {"tokenizer": "subwords", "subwords": self.tokenizer.definition}
        return {"tokenizer": self.tokenizer.name, "vocabulary": self.vocabulary.get_itos()}

    def __len__(self) -> int:
        return len(self.tokenizer if self.vocabulary is None else self.vocabulary)

    def encode(self, texts: Iterable[str], max_length: int | None = None) -> EncodedTexts:
        return encode(
            _normalized(texts, self.tokenizer), self.tokenizer, self.vocabulary, max_length
        )

    def unknown_share(self, ids: Tensor) -> float:
        return 0 if self.vocabulary is None else int((ids == 0).sum()) / max(len(ids), 1)

    def encode_long(self, text: str) -> Tensor:
        return self.encode(_pieces(text)).ids

    def decode(self, ids: Sequence[int]) -> str:
        if self.vocabulary is None:
            return self.tokenizer.decode(ids)
        return ("" if self.tokenizer.name in _REVERSIBLE else " ").join(
            self.vocabulary.lookup_tokens(ids)
        )
