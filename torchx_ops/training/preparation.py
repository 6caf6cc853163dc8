"""From a user's data and settings to a model and its task."""

import hashlib
import math
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchx_ops.data import TokenDataset
from torchx_ops.data.labelled import Examples, Reader, hold_out
from torchx_ops.data.text_file import read_text
from torchx_ops.errors import InputError
from torchx_ops.training.codec import Codec
from torchx_ops.training.tasks import Task, Windows
from torchx_ops.training.text_model import TextModel

MODEL_OPTIONS = (
    "width",
    "layers",
    "heads",
    "head_dim",
    "feedforward",
    "dropout",
    "max_length",
    "positions",
)
# With few texts, the default number of epochs grows to give about this many steps.
_ENOUGH_STEPS, _MOST_EPOCHS = 150, 40


@dataclass(frozen=True)
class Sources:
    data: str
    test: Path | None
    word_list: Path | None
    reader: Reader


@dataclass(frozen=True)
class Preparation:
    text_model: TextModel
    task: Task
    summary: list[str]
    fingerprint: str  # of the examples, as the model sees them
    test_characters: int = 0  # of a language model's validation text
    test_unknown: float = 0  # and the share of its tokens that are unknown


def prepare_classifier(sources: Sources, settings: dict[str, Any]) -> Preparation:
    train, test = sources.reader.examples(sources.data)
    if sources.test:
        first, second = sources.reader.examples(sources.test)
        test = second or first
    elif test is None:
        train, test = hold_out(train, settings["test_share"], settings["seed"])
    counts = Counter(label for _, label in train)
    labels = sorted(counts)
    if len(labels) < 2:
        raise InputError(f"{sources.data}: needs at least two classes, and has only {labels[0]!r}")
    if not settings["exact_labels"]:
        _refuse_lookalikes(sources.data, labels)
    if unseen := sorted({label for _, label in test} - counts.keys()):
        raise InputError(
            f"{sources.test or sources.data}: the test label {unseen[0]!r} is on no training text"
        )
    classes = settings["num_classes"] or len(labels)
    if max(classes, 2) != len(labels):
        raise InputError(
            f"--num-classes {classes} does not fit the {len(labels)} labels of {sources.data}"
        )

    codec = _codec(sources, settings, [text for text, _ in train])
    indices = {label: index for index, label in enumerate(labels)}

    def encoded(examples: Examples) -> TokenDataset:
        texts = codec.encode((text for text, _ in examples), settings["max_length"])
        return TokenDataset(
            texts, torch.tensor([indices[label] for _, label in examples], dtype=torch.int64)
        )

    sets = encoded(train), encoded(test)
    per_epoch = math.ceil(len(train) / settings["batch_size"])
    epochs = settings["epochs"] or min(
        settings["least_epochs"] * math.ceil(_ENOUGH_STEPS / per_epoch), _MOST_EPOCHS
    )
    shown = ", ".join(f"{label!r} {counts[label]:,}" for label in labels[:8])
    return Preparation(
        _model("classifier", settings, codec, labels, num_classes=classes),
        Task(*sets, settings["batch_size"], epochs * per_epoch, settings["seed"], epochs),
        [
            f"{len(train):,} training texts, {len(test):,} test texts, {len(codec):,} tokens in "
            "the vocabulary",
            f"{len(labels):,} classes: {shown}{', ...' * (len(labels) > 8)}",
            f"{sum(each.texts.truncated for each in sets):,} texts cut short at "
            f"{settings['max_length']:,} tokens",
            f"{codec.unknown_share(sets[0].texts.ids):.1%} of the training tokens are unknown",
        ],
        _fingerprint(
            *(x for each in sets for x in (each.texts.ids, each.texts.lengths, each.labels))
        ),
    )


def prepare_language_model(sources: Sources, settings: dict[str, Any]) -> Preparation:
    train = _read_whole(Path(sources.data), sources.reader.encoding)
    if sources.test:
        test = _read_whole(sources.test, sources.reader.encoding)
    else:
        cut = len(train) - int(len(train) * settings["test_share"])
        train, test = train[:cut], train[cut:]
    codec = _codec(sources, settings, [train])
    train_ids, test_ids, length = (
        codec.encode_long(train),
        codec.encode_long(test),
        settings["max_length"],
    )
    if len(train_ids) <= length:
        raise InputError(
            f"{sources.data}: has {len(train_ids):,} tokens to train on; --max-length ({length}) "
            "must be fewer"
        )
    sets = Windows(train_ids, length, 1), Windows(test_ids, length, length)
    return Preparation(
        _model("lm", settings, codec, []),
        Task(*sets, settings["batch_size"], settings["steps"], settings["seed"]),
        [
            f"{len(train_ids):,} training tokens, {len(test_ids):,} validation tokens, "
            f"{len(codec):,} in the vocabulary"
        ],
        _fingerprint(train_ids, test_ids),
        len(test),
        codec.unknown_share(test_ids),
    )


def _read_whole(path: Path, encoding: str) -> str:
    if not (text := read_text(path, encoding)).strip():
        raise InputError(f"{path}: the file is empty")
    return text


def _refuse_lookalikes(source: str, labels: list[str]) -> None:
    spellings: dict[str, str] = {}
    for label in labels:
        first = spellings.setdefault(
            unicodedata.normalize("NFKC", label).casefold().rstrip("."), label
        )
        if first != label:
            raise InputError(
                f"{source}: the labels {first!r} and {label!r} look like one class; spell them "
                "alike, or add --exact-labels"
            )


def _codec(sources: Sources, settings: dict[str, Any], texts: list[str]) -> Codec:
    codec = Codec.fit(settings["tokenizer"], texts, sources.word_list, sources.reader.encoding)
    if len(codec) < 2:
        raise InputError(
            f"{sources.data}: no token occurs twice, so there is nothing to learn; try "
            "--tokenizer characters"
        )
    return codec


def _model(
    task: str, settings: dict[str, Any], codec: Codec, labels: list[str], **others: int
) -> TextModel:
    torch.manual_seed(settings["seed"])
    options = {name: settings[name] for name in MODEL_OPTIONS if name in settings} | others
    try:
        return TextModel(task, settings["model"], options, codec, labels)
    except ValueError as error:
        raise InputError(str(error)) from None


def _fingerprint(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.numpy().data)
    return digest.hexdigest()
