import json

from torchx_ops.cli import main

SMALL = "--width 8 --layers 1 --heads 2 --head-dim 8 --feedforward 8 --max-length 16 --batch-size 8"


def arguments(data, out, options=""):
    settings = f"{SMALL} --epochs 4 --learning-rate 0.01 --device cpu {options}".split()
    return ["train", "classifier", str(data), "--out", str(out), *settings]


def train(data, out, options=""):
    return main(arguments(data, out, options))


def one_line(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def files(run):
    return {path.name: path.read_bytes() for path in run.iterdir()}
