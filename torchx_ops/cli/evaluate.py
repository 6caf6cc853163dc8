import argparse
import json
from pathlib import Path
from typing import Any

from torchx_ops.cli.options import (
    COLUMNS,
    add_columns,
    add_device,
    add_encoding,
    add_precision,
    add_run,
    columns_from,
)
from torchx_ops.errors import InputError
from torchx_ops.training import Tagger, report, run_folder
from torchx_ops.training.evaluation import Evaluation, evaluate_classifier, evaluate_tagger
from torchx_ops.training.loading import PREDICTING, load_for, with_pair_column
from torchx_ops.training.preparation.classifier import as_target, reader_for
from torchx_ops.training.preparation.tagger import read_sentences
from torchx_ops.training.progress import progress
from torchx_ops.training.records import as_json

_PICTURES = (".png", ".svg", ".pdf")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("evaluate", help="show what a run gets right and wrong")
    add_run(parser)
    parser.add_argument("file", metavar="FILE", help="labelled data, of any kind that train reads")
    parser.add_argument("--json", metavar="FILE", type=Path, help="write all the figures there")
    parser.add_argument(
        "--picture", metavar="FILE", type=Path, help=f"draw them there ({', '.join(_PICTURES)})"
    )
    add_columns(parser, *COLUMNS)
    add_encoding(parser)
    add_device(parser)
    add_precision(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    _check_outputs(options)
    model = load_for(PREDICTING, options.folder, options.device, options.precision)
    evaluation = _evaluate(model, options)
    print(report.long_form(model.run, evaluation), flush=True)
    if options.json:
        figures = {key: x for key, x in as_json(evaluation).items() if key != "points"}
        text = json.dumps(figures, indent=1, ensure_ascii=False)
        options.json.write_text(text + "\n", "utf-8", errors="replace")
    if options.picture:
        report.draw(evaluation, options.picture)


def _check_outputs(options: argparse.Namespace) -> None:
    if options.picture and options.picture.suffix.lower() not in _PICTURES:
        raise InputError(f"{options.picture}: a picture's name must end in {', '.join(_PICTURES)}")
    inputs = [Path(options.file), *run_folder.needed_files(options.folder)]
    for path in filter(None, (options.json, options.picture)):
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise InputError(f"{path}: is read by this command; name another file")
        if not path.parent.is_dir():
            raise InputError(f"{path.parent}: no such folder")


def _evaluate(model: Any, options: argparse.Namespace) -> Evaluation:
    run = model.run
    columns = columns_from(options, run.columns)
    if isinstance(model, Tagger):
        sentences = read_sentences(options.file, columns, options.encoding)
        words = progress([each.words for each in sentences], "evaluating", " rows", delay=2)
        return evaluate_tagger(model, sentences, words)
    reader = reader_for(columns, options.encoding, run.target == "number")
    first, test = with_pair_column(reader, run).examples(options.file)
    examples = as_target(run.target, test or first, options.file)
    texts = progress([text for text, _ in examples], "evaluating", " rows", delay=2)
    return evaluate_classifier(model, examples, texts)
