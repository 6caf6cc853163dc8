"""Opens trained runs."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchx_ops.data.labelled import Reader, Row
from torchx_ops.errors import InputError, note
from torchx_ops.frozen.freeze import freeze
from torchx_ops.training import networks, run_folder
from torchx_ops.training.job import choose_device
from torchx_ops.training.ngrams import NgramModel
from torchx_ops.training.predictors import Classifier, Generator, Tagger
from torchx_ops.training.records import Run

PREDICTING, GENERATING = ("classifier", "tagger"), ("lm",)


class Trained(NamedTuple):
    run: Run
    codec: Any
    network: Any
    ngrams: NgramModel | None = None

    def predictor(self, device: torch.device, precision: str = "float32") -> Any:
        """Frozen, if it runs on the CPU. Only there is there a choice of precision."""
        if device.type == "cpu":
            network = freeze(self.network, precision=precision, skip_padding=True)
        elif precision == "float32":
            network = self.network.to(device).eval()
        else:
            raise InputError(
                f"the precision {precision} is for the CPU, but the device is {device}"
            )
        parts = self.run, self.codec, network, device
        if self.run.task == "classifier":
            return Classifier(*parts, ngrams=self.ngrams)
        return Tagger(*parts) if self.run.task == "tagger" else Generator(*parts)


def read_trained(
    folder: str | Path, tasks: Collection[str] = (*PREDICTING, *GENERATING)
) -> Trained:
    """A finished run, or with a warning the best weights so far of one that is not."""
    folder = Path(folder)
    checkpoint = run_folder.read(folder)
    run = checkpoint.run
    if run.task not in tasks:
        command = "generate" if run.task in GENERATING else "predict"
        raise InputError(f"{folder}: was made by `train {run.task}`, so it is for `{command}`")
    with run_folder.reporting_damage(checkpoint.path):
        codec, tensors, is_ours = networks.codec_of(run), checkpoint.tensors(), not run.pretrained
        with torch.device("meta") if is_ours else nullcontext():
            network = networks.network_of(run, codec)
        weights = tensors.get(run_folder.BEST) or tensors[run_folder.NETWORK]
        networks.load_weights(network, weights, assign=is_ours)
        ngrams = tensors.get(run_folder.NGRAMS)
        trained = Trained(run, codec, network.eval(), NgramModel(**ngrams) if ngrams else None)
    _report_progress(folder, run.step, run.steps)
    return trained


def _report_progress(folder: Path, step: int, steps: int) -> None:
    if step == 0:
        raise InputError(
            f"{folder}: is untrained, at step 0 of {steps:,}; wait for its first checkpoint, or "
            "repeat `train` with --resume"
        )
    if step < steps:
        note(f"{folder}: is unfinished; using its checkpoint at step {step:,} of {steps:,}")
    if run_folder.has_successor(folder):
        note(f"{folder}: its --overwrite has not finished; using the earlier model")


def load_for(tasks: Collection[str], run: str | Path, device: str | None, precision: str) -> Any:
    place = choose_device(device or (None if precision == "float32" else "cpu"))
    return read_trained(run, tasks).predictor(place, precision)


def load(run: str | Path, *, precision: str = "float32", device: str | None = None) -> Any:
    """A trained run, as an object to call many times: a `Classifier`, `Tagger` or `Generator`."""
    return load_for((*PREDICTING, *GENERATING), run, device, precision)


def with_pair_column(reader: Reader, run: Run) -> Reader:
    """The run's own, unless the reader names another."""
    if reader.pair_column and not run.has_pairs:
        raise InputError("--pair-column needs a run that was trained on pairs")
    return replace(reader, pair_column=reader.pair_column or run.columns.pair_column)


def read_rows(run: Run, path: Path, reader: Reader, keep: Sequence[str] = ()) -> Iterator[Row]:
    """By default from the column that the run was trained on, if the file has that."""
    rows = with_pair_column(reader, run).rows(path, keep, run.columns.text_column)
    return chain(list(islice(rows, 1)), rows)  # so that a bad file raises now


def predict(
    run: str | Path,
    texts: str | Path | Iterable[Any],
    *,
    text_column: str | None = None,
    encoding: str = "utf-8",
    device: str | None = None,
    precision: str = "float32",
) -> list[Any]:
    """What `load(run)` gives for each text. A string in place of the texts is a file's path."""
    model = load_for(PREDICTING, run, device, precision)
    if isinstance(texts, str | Path):
        rows = read_rows(model.run, Path(texts), Reader(text_column, encoding=encoding))
        texts = (row.text for row in rows)
    return model(iter(texts) if isinstance(texts, tuple) else texts)


def generate(
    run: str | Path,
    prompt: str = "",
    tokens: int = 500,
    *,
    seed: int | None = None,
    device: str | None = None,
    precision: str = "float32",
    **sampling: Any,
) -> str:
    """The prompt and its continuation. `sampling` is temperature, top_k, top_p and use_cache."""
    return load_for(GENERATING, run, device, precision)(prompt, tokens, seed=seed, **sampling)
