import argparse
import inspect
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torchx_ops.data import Vocabulary, imdb
from torchx_ops.models import TransformerClassifier
from torchx_ops.training import loop
from torchx_ops.training.classifier import TextClassifier, claim_folder, tokenize


def _number(kind: type, wanted: str, holds: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if holds(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, got {text!r}")

    return parse


_COUNT = _number(int, "a whole number above 0", lambda n: n > 0)
_MODEL_OPTIONS = {
    "width": (_COUNT, "width of the embeddings and blocks"),
    "layers": (_COUNT, "number of blocks"),
    "heads": (_COUNT, "attention heads in a block"),
    "head_dim": (_COUNT, "width of each head"),
    "feedforward": (_COUNT, "width of the feed-forward layer"),
    "dropout": (_number(float, "from 0 to below 1", lambda p: 0 <= p < 1), "dropout probability"),
    "max_length": (_COUNT, "tokens kept from the start of each text"),
    "num_classes": (_number(int, "1 or 2", lambda n: n in (1, 2)), "2 for softmax, 1 for sigmoid"),
}


def add_parser(commands: Any) -> None:
    tasks = commands.add_parser("train", help="train a model").add_subparsers(
        required=True, metavar="TASK"
    )
    parser = tasks.add_parser("classifier", help="a transformer that classifies movie reviews")
    parser.add_argument(
        "data",
        metavar="DATA",
        help="an aclImdb folder or archive; imdb, to download it; or imdb-sample (the demo extra)",
    )
    parser.add_argument(
        "--out", metavar="RUN", type=Path, required=True, help="a new folder for the model"
    )

    def option(name: str, kind: Any, default: Any, meaning: str) -> None:
        flag = "--" + name.replace("_", "-")
        parser.add_argument(
            flag, type=kind, default=default, metavar="N", help=f"{meaning} ({default})"
        )

    option("epochs", _COUNT, 1, "passes over the training texts")
    option("batch_size", _COUNT, 64, "texts in a step")
    option(
        "learning_rate",
        _number(float, "above 0", lambda x: 0 < x < math.inf),
        1e-3,
        "Adam's peak rate",
    )
    option(
        "seed",
        _number(int, "from 0 to 2^63", lambda n: 0 <= n <= 2**63),
        0,
        "for the weights, order and dropout",
    )
    defaults = inspect.signature(TransformerClassifier).parameters
    for name, (kind, meaning) in _MODEL_OPTIONS.items():
        option(name, kind, defaults[name].default, meaning)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    train, test = imdb.load(options.data)
    claim_folder(options.out)  # before the training, which a refusal afterwards would waste
    torch.manual_seed(options.seed)
    classifier = TextClassifier(
        Vocabulary.build(map(tokenize, train.texts)),
        imdb.LABELS,
        {name: getattr(options, name) for name in _MODEL_OPTIONS},
    )
    dataset = classifier.encode(train.texts, train.labels)
    words = len(classifier.vocabulary)
    print(
        f"{len(train.texts):,} training texts, {len(test.texts):,} test texts, {words:,} words",
        flush=True,
    )

    start = time.perf_counter()
    loop.train(
        classifier.model,
        dataset,
        epochs=options.epochs,
        batch_size=options.batch_size,
        learning_rate=options.learning_rate,
    )
    classifier.save(options.out)
    print(f"trained in {time.perf_counter() - start:.0f} s, and saved to {options.out}", flush=True)

    pairs = zip(classifier.predict(test.texts), test.labels, strict=True)
    right = sum(label == classifier.labels[index] for (label, _), index in pairs)
    print(f"test accuracy: {right / len(test.labels):.2%}")
