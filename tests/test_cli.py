import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.reviews import write_imdb
from torchx_ops.check import cases
from torchx_ops.cli import main
from torchx_ops.ops import masked_softmax
from torchx_ops.training.classifier import TextClassifier

SMALL = "--width 8 --layers 1 --heads 2 --head-dim 8 --feedforward 8 --max-length 16 --batch-size 8"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_imdb(tmp_path_factory.mktemp("data"))


def train(data, out, options=""):
    settings = f"{SMALL} --epochs 4 --learning-rate 0.01 {options}".split()
    return main(["train", "classifier", str(data), "--out", str(out), *settings])


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert train(data, folder) == 0
    return folder


@pytest.mark.parametrize("classes", [1, 2])
def test_learns_and_predicts(classes, data, tmp_path, capsys):
    assert train(data, tmp_path / "run", f"--num-classes {classes}") == 0
    assert float(capsys.readouterr().out.split("test accuracy: ")[1].strip("%\n")) > 95
    texts = ["Superb, lovely film!", "dull and AWFUL " * 50, "", "great"]
    with (tmp_path / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    assert main(["predict", str(tmp_path / "run"), str(tmp_path / "texts.csv")]) == 0
    header, *rows = csv.reader(capsys.readouterr().out.splitlines())
    assert header == ["label", "confidence"] and len(rows) == 4
    assert [rows[i][0] for i in (0, 1, 3)] == ["pos", "neg", "pos"]
    assert all(0.5 <= float(confidence) <= 1 for _, confidence in rows)


def test_lstm_learns_and_predicts(data, tmp_path, capsys):
    command = ["train", "classifier", str(data), "--out", str(tmp_path), "--model", "lstm"]
    assert main([*command, "--heads", "2"]) == 1
    assert "--heads does not apply to --model lstm" in capsys.readouterr().err
    assert main([*command, "--width", "16", "--batch-size", "4", "--learning-rate", "0.02"]) == 0
    assert float(capsys.readouterr().out.split("test accuracy: ")[1].strip("%\n")) > 95
    predictions = TextClassifier.load(tmp_path).predict(["great superb", "awful dull", ""])
    assert [label for label, _ in predictions[:2]] == ["pos", "neg"]


def test_one_seed_gives_one_model(data, run, tmp_path):
    train(data, tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


def test_runs_as_a_module_on_a_file_with_no_rows(run, tmp_path):
    (tmp_path / "texts.csv").write_text("text\n")
    command = [sys.executable, "-m", "torchx_ops", "predict", run, "texts.csv"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "label,confidence\n"


def test_format_1_still_opens():
    classifier = TextClassifier.load(Path(__file__).parent / "fixtures/format_1")
    labels, confidences = zip(
        *classifier.predict(["a superb film", "the plot was dull"]), strict=True
    )
    assert labels == ("pos", "neg")
    assert confidences == pytest.approx((0.9802, 0.9737), abs=1e-4)


def one_line(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_existing_run_is_left_alone(data, run, capsys):
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert train(data, run, "--seed 1") == 1
    assert "already exists" in one_line(capsys)
    assert before == {path: path.read_bytes() for path in run.iterdir()}


def test_missing_files(run, tmp_path, capsys):
    assert train(tmp_path / "nothing", tmp_path / "out") == 1
    assert "nothing: No such file" in one_line(capsys) and not (tmp_path / "out").exists()
    assert main(["predict", str(run), str(tmp_path / "nothing.csv")]) == 1
    assert "nothing.csv: No such file" in one_line(capsys)
    assert main(["predict", str(tmp_path), "texts.csv"]) == 1
    assert "no run.json" in one_line(capsys)


def test_diverged_training_saves_nothing(data, tmp_path, capsys):
    assert train(data, tmp_path, "--learning-rate 1e30") == 1
    assert "lower the learning rate" in capsys.readouterr().err and not list(tmp_path.iterdir())


def changed(**fields):
    return lambda content: json.dumps({**json.loads(content), **fields}).encode()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-4] + b"\0\0\0\1", "safetensors: damaged"),
        ("run.json", lambda content: content[:50], "run.json: damaged"),
        ("run.json", changed(vocabulary=["<unk>"]), "run.json: damaged"),
        ("run.json", changed(labels=["neg"]), "run.json: damaged"),
        ("run.json", changed(format_version=99), "format 99"),
    ],
)
def test_damaged_run(name, damage, message, run, tmp_path, capsys):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert main(["predict", str(folder), "texts.csv"]) == 1
    assert message in one_line(capsys)


def test_accents_may_be_decomposed(run):
    composed, decomposed, unknown = TextClassifier.load(run).predict(["café", "cafe\u0301", "cafx"])
    assert composed[1] == pytest.approx(decomposed[1]) != unknown[1]


def test_check_passes_and_notices_a_wrong_kernel(capsys, monkeypatch):
    monkeypatch.setattr(cases, "CASES", cases.SMALL_CASES)
    assert main(["check"]) == 0
    assert re.search(
        r"CPU kernels: \w+.*\bcpu\n  attention +ok", capsys.readouterr().out, re.DOTALL
    )
    monkeypatch.setattr(
        masked_softmax.OP, "_differentiable", lambda x, mask, *_: (x + 0 * mask).softmax(-1)
    )
    with pytest.raises(SystemExit, match="the check failed"):
        main(["check"])
    assert re.search(r"masked_softmax +FAILED: .*\n  dropout +ok", capsys.readouterr().out)
