"""A pretrained model's own tokenizer."""

import re
import tempfile
import threading
from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchx_ops.data import EncodedTexts
from torchx_ops.data.text_file import without_surrogates
from torchx_ops.errors import InputError
from torchx_ops.training import pretrained
from torchx_ops.training.codec import normalized
from torchx_ops.training.inputs import Inputs

_FILE_NAME = re.compile(r"\w[\w.-]*\.(json|txt|jinja)")
_CHUNK = 1024  # texts; the library's encodings are large


def _clean(texts: Iterable[str]) -> list[str]:
    return [without_surrogates(text) for text in normalized(texts)]


def download_files(source: str, task: str) -> dict[str, str]:
    # A tagger's words come apart, and byte-level tokenizers need the space before each.
    options = {"add_prefix_space": True} if task == "tagger" else {}
    with pretrained.reporting_source(source), tempfile.TemporaryDirectory() as folder:
        load = pretrained.library().AutoTokenizer.from_pretrained
        tokenizer = load(source, trust_remote_code=False, **options)
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"--from {source}: needs a tokenizer.json file, and has none")
        splitter = tokenizer.backend_tokenizer.pre_tokenizer
        if options and hasattr(splitter, "add_prefix_space"):  # some classes only note the option
            splitter.add_prefix_space = True
        tokenizer.save_pretrained(folder)
        paths = sorted(path for path in Path(folder).iterdir() if _FILE_NAME.fullmatch(path.name))
        return {path.name: path.read_text("utf-8") for path in paths}


class PretrainedCodec:
    banned = ()  # tokens that are never generated

    def __init__(self, files: dict[str, str], window: int) -> None:
        """A tagger's sentences are cut into windows of that many tokens."""
        self.files, self.window = files, window
        with tempfile.TemporaryDirectory() as folder, pretrained.quietly():
            for name, content in files.items():
                if not _FILE_NAME.fullmatch(name):
                    raise ValueError(f"{name!r:.60} is no name for a tokenizer's file")
                Path(folder, name).write_text(content, "utf-8")
            load = pretrained.library().AutoTokenizer.from_pretrained
            self.tokenizer = load(folder, trust_remote_code=False)
        self.tokenizer.truncation_side = "right"
        self._special = torch.tensor(self.tokenizer.all_special_ids, dtype=torch.int32)
        self._lock = threading.Lock()  # each call sets the tokenizer's truncation

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files, self.window)

    def __len__(self) -> int:
        return len(self.tokenizer)

    def _encodings(self, *texts: Any, **options: Any) -> Any:
        with self._lock:
            return self.tokenizer(*texts, return_attention_mask=False, verbose=False, **options)

    def encode_texts(self, texts: Sequence[Any], max_length: int) -> Inputs:
        ids: list[list[int]] = []
        segments: list[list[int]] = []
        cut = 0
        for chunk in batched(texts, _CHUNK):
            is_pair = isinstance(chunk[0], tuple)
            sides = [_clean(side) for side in (zip(*chunk, strict=True) if is_pair else [chunk])]
            if is_pair:
                sides = [self._shortened(side, max_length) for side in sides]
            encoded = self._encodings(*sides, truncation=True, max_length=max_length)
            ids += encoded["input_ids"]
            segments += encoded.get("token_type_ids", []) if is_pair else []
            cut += sum(bool(each.overflowing) for each in encoded.encodings)
        return Inputs(EncodedTexts.join(ids, cut), (EncodedTexts.join(segments),) * bool(segments))

    def _shortened(self, texts: list[str], most: int) -> list[str]:
        """The library cuts a pair by joining each part of one text with each of the other."""
        encoded = self._encodings(texts, add_special_tokens=False, truncation=True, max_length=most)
        pairs = zip(texts, encoded.encodings, strict=True)
        return [text[: each.offsets[-1][1]] if each.overflowing else text for text, each in pairs]

    def encode_words(self, sentences: Sequence[Sequence[str]]) -> Inputs:
        """With the place of each word's first subword."""
        options = {"is_split_into_words": True, "truncation": True, "max_length": self.window}
        ids, starts = [], []
        for chunk in batched(sentences, _CHUNK):
            encodings = self._encodings([_clean(words) for words in chunk], **options).encodings
            for words, first in zip(chunk, encodings, strict=True):
                windows = [first, *first.overflowing]
                owners = [word for window in windows for word in window.word_ids]
                places = {word: place for place, word in reversed([*enumerate(owners)])}
                ids.append([x for window in windows for x in window.ids])
                # A word of invisible characters has no subword.
                starts.append([places.get(word, 0) for word in range(len(words))])
        return Inputs(EncodedTexts.join(ids), (EncodedTexts.join(starts),))

    def encode_long(self, text: str) -> Tensor:
        """In parts that end with a word, where tokenizers cut too."""
        parts = re.findall(r"(?s:.{1,8192})(?:\s*\S+)?", text)
        chunks = (self._encodings(_clean(x), add_special_tokens=False) for x in batched(parts, 64))
        ids = [EncodedTexts.join(chunk["input_ids"]).ids for chunk in chunks]
        return torch.cat(ids) if ids else torch.zeros(0, dtype=torch.int32)

    def encode_prompt(self, text: str) -> list[int]:
        return self.opening() + self.encode_long(text).tolist()

    def opening(self) -> list[int]:
        """What the model expects before a text."""
        first = self._encodings(["a"])["input_ids"][0][:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def is_unknown(self, ids: Tensor) -> Tensor:
        unknown = self.tokenizer.unk_token_id
        return ids == (-1 if unknown is None else unknown)

    def knows_a_token(self, inputs: Inputs) -> Tensor:
        return inputs.has_any(~torch.isin(inputs.tokens.ids, self._special))
