"""A model with its vocabulary and labels, and the folder that holds them."""

import hashlib
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torchx_ops.data import TokenDataset, Vocabulary, basic_english
from torchx_ops.errors import InputError
from torchx_ops.models import LSTMClassifier, TransformerClassifier
from torchx_ops.training.loop import probabilities

FORMAT_VERSION = 1
MODELS: dict[str, Any] = {"transformer": TransformerClassifier, "lstm": LSTMClassifier}
_WEIGHTS, _DESCRIPTION = "model.safetensors", "run.json"


def tokenize(text: str) -> list[str]:
    """`basic_english`, with an accent the same whether it was saved composed or not."""
    return basic_english(unicodedata.normalize("NFC", text))


class TextClassifier:
    """`options` are the model's arguments after the vocabulary size, and always `max_length`."""

    def __init__(
        self, vocabulary: Vocabulary, labels: Sequence[str], kind: str, options: dict[str, Any]
    ) -> None:
        self.vocabulary, self.labels, self.options = vocabulary, list(labels), options
        self.kind, self.max_length = kind, options["max_length"]
        arguments = {
            name: x for name, x in options.items() if kind != "lstm" or name != "max_length"
        }
        self.model = MODELS[kind](len(vocabulary), **arguments)

    def encode(self, texts: Sequence[str], labels: Sequence[int]) -> TokenDataset:
        """Keeps the first `max_length` tokens of each text."""
        limit = self.max_length
        return TokenDataset((self.vocabulary(tokenize(text)[:limit]) for text in texts), labels)

    def predict(self, texts: Sequence[str]) -> list[tuple[str, float]]:
        """The likeliest label of each text, and its probability."""
        if not texts:
            return []
        confidence, index = probabilities(self.model, self.encode(texts, [0] * len(texts))).max(1)
        return [
            (self.labels[i], p) for i, p in zip(index.tolist(), confidence.tolist(), strict=True)
        ]

    def save(self, folder: Path) -> None:
        """Writes into a new or empty folder. Only run.json makes it a run, so that goes last."""
        claim_folder(folder)
        weights = safetensors.torch.save(self.model.state_dict())
        description = {
            "format_version": FORMAT_VERSION,
            "model": self.kind,
            "options": self.options,
            "labels": self.labels,
            "tokenizer": "basic_english",
            "weights_sha256": hashlib.sha256(weights).hexdigest(),
            "vocabulary": self.vocabulary.tokens,
        }
        (folder / _WEIGHTS).write_bytes(weights)
        (folder / _DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "TextClassifier":
        if not (folder / _DESCRIPTION).is_file():
            raise InputError(f"{folder}: not a trained run, since it has no {_DESCRIPTION}")
        try:
            description = json.loads((folder / _DESCRIPTION).read_bytes())
            if (version := description["format_version"]) != FORMAT_VERSION:
                raise InputError(
                    f"{folder}: has format {version!r}, and this torchx_ops reads format "
                    f"{FORMAT_VERSION}; upgrade torchx_ops"
                )
            weights = (folder / _WEIGHTS).read_bytes()
            if hashlib.sha256(weights).hexdigest() != description["weights_sha256"]:
                raise InputError(f"{folder / _WEIGHTS}: damaged, or from another run")
            vocabulary = Vocabulary(description["vocabulary"])
            with torch.device("meta"):
                classifier = cls(
                    vocabulary, description["labels"], description["model"], description["options"]
                )
            classifier.model.load_state_dict(safetensors.torch.load(weights), assign=True)
            if len(classifier.labels) != max(classifier.model.head.out_features, 2):
                raise ValueError("the labels do not fit the model")
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            cause = f"no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
            raise InputError(f"{folder / _DESCRIPTION}: damaged ({cause[:200]})") from None
        return classifier


def claim_folder(folder: Path) -> None:
    """Makes the folder for a run, and refuses one that holds anything or cannot be written."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: already exists; remove it, or name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _WEIGHTS).touch()
    (folder / _WEIGHTS).unlink()
