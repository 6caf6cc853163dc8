import errno
import itertools
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from tests.cli.commands import arguments, files, metrics, one_line, train
from torchx_ops.cli import main
from torchx_ops.training import metrics as metrics_module
from torchx_ops.training import predict, run_folder

THREE_STEPS = "--epochs 1 --batch-size 40 --checkpoint-seconds 0"


class Killed(BaseException):
    pass


def fail_at(patch, moment, error, names=("fsync", "replace", "unlink")):
    """Makes one of the calls that change the disk fail."""
    calls = itertools.count()

    def call(real, *args, **options):
        if next(calls) == moment:
            raise error
        return real(*args, **options)

    for name in names:
        patch.setattr(os, name, partial(call, getattr(os, name)))


@pytest.fixture
def no_curve(monkeypatch):
    monkeypatch.setattr(metrics_module, "draw", lambda *_: None)


def test_resuming_after_a_kill_at_any_write_gives_the_same_run(data, tmp_path, no_curve):
    assert train(data, tmp_path / "whole", THREE_STEPS) == 0
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        try:
            with pytest.MonkeyPatch.context() as patch:
                fail_at(patch, moment, Killed())
                train(data, folder, THREE_STEPS)
            break
        except Killed:
            assert train(data, folder, f"{THREE_STEPS} --resume") == 0
            assert files(folder) == files(tmp_path / "whole")
    assert moment > 20


def test_resuming_after_a_real_kill_needs_no_options(data, run, tmp_path):
    command = [
        sys.executable,
        "-m",
        "torchx_ops",
        *arguments(data, tmp_path, "--checkpoint-seconds 0"),
    ]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(tmp_path.glob("checkpoint-[3-9].safetensors")):
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "model.safetensors").exists()
    assert (
        main(
            [
                "train",
                "classifier",
                str(data),
                "--out",
                str(tmp_path),
                "--resume",
                "--device",
                "cpu",
            ]
        )
        == 0
    )
    assert files(tmp_path) == files(run)


@pytest.mark.parametrize("moment", [10, 12])
def test_full_disk_leaves_the_last_checkpoint_whole(
    moment, data, tmp_path, capsys, monkeypatch, no_curve
):
    fail_at(monkeypatch, moment, OSError(errno.ENOSPC, "No space left on device"), ["fsync"])
    assert train(data, tmp_path, THREE_STEPS) == 1
    assert "No space left on device" in capsys.readouterr().err.splitlines()[-1]
    assert run_folder.read(tmp_path).description["step"] == 1 and len(predict(tmp_path, ["a"])) == 1


def test_resuming_refuses_other_options_and_data(data, run, tmp_path, capsys):
    before, other = files(run), shutil.copytree(data, tmp_path / "other")
    assert train(data, run, "--resume --seed 5") == 1
    assert "cannot resume with --seed 5; it began with 0" in one_line(capsys)
    (other / "train/pos/0_5.txt").write_text("dull")
    assert train(other, run, "--resume") == 1
    assert "other data" in one_line(capsys) and files(run) == before


def test_overwriting_touches_only_a_runs_own_files(data, run, tmp_path, capsys):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    assert train(data, folder, "--overwrite --epochs 1") == 0
    assert (folder / "notes.txt").read_text() == "mine" and metrics(folder)[-1]["step"] == 15
    (tmp_path / "model.safetensors").write_text("mine")
    assert train(data, tmp_path, "--overwrite") == 1
    assert "is not a run" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "checkpoint-500.safetensors"])
@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_other_programs_files_are_no_run(name, flag, data, tmp_path, capsys):
    (tmp_path / name).write_text("{}")
    assert train(data, tmp_path, flag) == 1
    assert "is not a run" in one_line(capsys) and files(tmp_path) == {name: b"{}"}


def test_two_trainings_cannot_share_a_folder(data, tmp_path, capsys):
    with run_folder.claim(tmp_path, False, False):
        assert train(data, tmp_path) == 1
    assert "another training" in one_line(capsys)


def test_checkpoint_of_format_1_predicts_and_resumes(data, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1", tmp_path / "run")
    labels, confidences = zip(*predict(folder, ["a superb film", "the plot was dull"]), strict=True)
    assert labels == ("pos", "neg") and confidences == pytest.approx((0.975, 0.9683), abs=1e-4)
    assert main(["train", "classifier", str(data), "--out", str(folder), "--resume"]) == 0
    assert metrics(folder)[-1]["test_accuracy"] > 0.95
