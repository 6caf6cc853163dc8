import argparse
import csv
import sys
from pathlib import Path
from typing import Any

from torchx_ops.data.table import read_columns
from torchx_ops.training.classifier import TextClassifier


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("predict", help="print a label and a confidence for each text")
    parser.add_argument("folder", metavar="RUN", type=Path, help="the folder that train wrote")
    parser.add_argument("file", metavar="FILE", type=Path, help="a CSV file with a text column")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    classifier = TextClassifier.load(options.folder)
    predictions = classifier.predict([text for (text,) in read_columns(options.file, ["text"])])
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["label", "confidence"])
    writer.writerows((label, f"{confidence:.4f}") for label, confidence in predictions)
