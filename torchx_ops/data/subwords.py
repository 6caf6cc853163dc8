__lazy_modules__ = ["tokenizers"]  # an extra

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from torchx_ops.data.text_file import read_text, without_surrogates
from torchx_ops.errors import InputError


class Subwords:
    """A Hugging Face `tokenizers` file. It is its own vocabulary, and adds no special tokens."""

    def __init__(self, definition: str, name: object = "the tokenizer") -> None:
        try:
            parse = tokenizers.Tokenizer.from_str
        except ImportError:
            raise InputError(
                "subwords need the tokenizers package: pip install tokenizers"
            ) from None
        self.definition = definition
        try:
            tokenizer: Any = parse(definition)
            if hasattr(tokenizer, "compile"):  # from its release 1.0 on
                tokenizer.padding = tokenizer.truncation = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_padding()
                tokenizer.no_truncation()
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"{name}: not a tokenizer.json file ({error})") from None
        self._tokenizer = tokenizer

    @classmethod
    def from_file(cls, path: str | Path) -> "Subwords":
        return cls(read_text(Path(path)), path)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.definition,)

    def __len__(self) -> int:
        return max(self._tokenizer.get_vocab().values(), default=-1) + 1

    def __call__(self, text: str) -> list[str]:
        return [self._tokenizer.id_to_token(index) for index in self.ids([text])[0]]

    def ids(self, texts: Sequence[str]) -> list[Sequence[int]]:
        whole = [without_surrogates(text) for text in texts]
        return [each.ids for each in self._tokenizer.encode_batch(whole, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids))
