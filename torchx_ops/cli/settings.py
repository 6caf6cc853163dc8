"""The options that decide what a training gives. A run stores them, for --resume."""

import argparse
import inspect
from typing import Any

from torchx_ops.cli.options import COUNT, POSITIVE, SEED, SHARE
from torchx_ops.errors import InputError
from torchx_ops.training.description import SETTINGS, check_fields
from torchx_ops.training.preparation import MODEL_OPTIONS
from torchx_ops.training.text_model import ARCHITECTURES, check_model

_OPTIONS: dict[str, tuple[Any, str]] = {
    "epochs": (COUNT, "passes over the texts (transformer: 1, lstm: 3; more for few texts)"),
    "steps": (COUNT, "training steps"),
    "batch_size": (COUNT, "examples in a step, over all devices"),
    "learning_rate": (POSITIVE, "Adam's peak rate"),
    "seed": (SEED, "for the held-out texts, weights, order and dropout"),
    "precision": (["fp32", "bf16"], "of the matrix products"),
    "test_share": (SHARE, "held out, if there is no test set"),
    "tokenizer": (str, "basic_english, whitespace, words, characters, or a tokenizer.json file"),
    "max_length": (COUNT, "the most tokens in an example"),
    "width": (COUNT, "width of the embeddings and layers"),
    "layers": (COUNT, "number of layers"),
    "heads": (COUNT, "attention heads in a layer"),
    "head_dim": (COUNT, "width of each head"),
    "feedforward": (COUNT, "width of the feed-forward layer"),
    "dropout": (SHARE, "dropout probability"),
    "positions": (["learned", "rotary"], "how the model knows where a token stands"),
    "exact_labels": (bool, "keep labels apart that differ only in letter case"),
    "num_classes": (
        COUNT,
        "1 trains two classes with sigmoid cross-entropy (the number of labels)",
    ),
}
_COMMON = {"seed": 0, "precision": "fp32", "learning_rate": 3e-3, "clip": 1.0}
_TASKS: dict[str, dict[str, Any]] = {
    "classifier": {
        "epochs": None,
        "num_classes": None,
        "exact_labels": None,
        "batch_size": 64,
        "max_length": 512,
        "test_share": 0.2,
        "tokenizer": "basic_english",
    },
    "lm": {
        "steps": 1500,
        "batch_size": 32,
        "max_length": 128,
        "test_share": 0.1,
        "tokenizer": "characters",
    },
}
_MODELS: dict[tuple[str, str], dict[str, Any]] = {
    ("classifier", "transformer"): {"least_epochs": 1, "learning_rate": 1e-3, "clip": None},
    ("classifier", "lstm"): {"least_epochs": 3},
    ("lm", "gpt"): {"width": 128, "layers": 4, "heads": 4, "positions": "rotary"},
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _defaults(task: str, model: str) -> dict[str, Any]:
    arguments = inspect.signature(ARCHITECTURES[task][model]).parameters
    own = {name: arguments[name].default for name in MODEL_OPTIONS if name in arguments}
    return {"model": model, **own, **_COMMON, **_TASKS[task], **_MODELS.get((task, model), {})}


def add_settings(parser: argparse.ArgumentParser, task: str) -> None:
    models = list(ARCHITECTURES[task])
    parser.add_argument("--model", choices=models, help=f"({models[0]})")
    for name, (kind, meaning) in _OPTIONS.items():
        values = {
            model: _defaults(task, model)[name]
            for model in models
            if name in _defaults(task, model)
        }
        if not values:
            continue
        same = len(values) == len(models) and len(set(values.values())) == 1
        shown = (
            values[models[0]] if same else ", ".join(f"{model}: {x}" for model, x in values.items())
        )
        parsing: dict[str, Any] = (
            {"choices": kind}
            if isinstance(kind, list)
            else {"type": kind, "metavar": "NAME" if kind is str else "N"}
        )
        if kind is bool:
            parsing = {"action": "store_const", "const": True}
        parser.add_argument(
            _flag(name), **parsing, help=meaning if shown is None else f"{meaning} ({shown})"
        )


def check_stored(task: str, stored: dict[str, Any]) -> None:
    """A default in place of a lost setting would go on with another training than the run's."""
    check_model(task, stored["model"], "settings.model")
    names = _defaults(task, stored["model"])
    check_fields(stored, {name: SETTINGS[name] for name in names}, names, "settings.")


def resolve_settings(options: argparse.Namespace, stored: dict[str, Any] | None) -> dict[str, Any]:
    settings = _defaults(
        options.task,
        options.model or (stored or {}).get("model") or next(iter(ARCHITECTURES[options.task])),
    )
    settings |= stored or {}
    for name in ("model", *_OPTIONS):
        if (value := getattr(options, name, None)) is None:
            continue
        if name not in settings:
            raise InputError(f"{_flag(name)} does not apply to --model {settings['model']}")
        if stored and value != settings[name]:
            was = "without it" if settings[name] is None else f"with {settings[name]}"
            raise InputError(
                f"{options.out}: cannot resume with {_flag(name)} {value}; it began {was}"
            )
        settings[name] = value
    return settings
