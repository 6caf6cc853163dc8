"""A run on disk: run.json, and the safetensors file that it names.

New weights get a name of their own, and run.json is then replaced in one step. So whenever a
process is killed or a disk fills up, run.json names a whole file.
"""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from torchx_ops.errors import InputError
from torchx_ops.training.description import check

FORMAT_VERSION = 1
DESCRIPTION, METRICS, CURVE = "run.json", "metrics.jsonl", "curve.png"
_FINAL = "model.safetensors"
_OPTIMIZER = "optimizer."
_WEIGHTS = re.compile(r"(model|checkpoint-\d+)\.safetensors")
_BEFORE_FIRST_CHECKPOINT = {
    "checkpoint-0.safetensors",
    "checkpoint-0.safetensors.partial",
    "run.json.partial",
}
_OURS = re.compile(rf"({_WEIGHTS.pattern}|{DESCRIPTION}|{METRICS}|{CURVE})(\.partial)?")


@dataclass(frozen=True)
class Checkpoint:
    description: dict[str, Any]
    content: bytes  # of the safetensors file

    def weights(self) -> dict[str, Tensor]:
        return {
            name: x
            for name, x in safetensors.torch.load(self.content).items()
            if not name.startswith(_OPTIMIZER)
        }

    def optimizer_state(self) -> dict[int, dict[str, Tensor]]:
        state: dict[int, dict[str, Tensor]] = {}
        for name, tensor in safetensors.torch.load(self.content).items():
            if name.startswith(_OPTIMIZER):
                _, index, key = name.split(".")
                state.setdefault(int(index), {})[key] = tensor
        return state


@contextmanager
def reporting_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
        ArithmeticError,
        AssertionError,  # as torch's modules check their sizes
        safetensors.SafetensorError,
    ) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(f"{folder / DESCRIPTION}: damaged ({cause[:200]})") from None


def read(folder: Path) -> Checkpoint:
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{folder}: not a trained run, since it has no {DESCRIPTION}")
    with reporting_damage(folder):
        description = json.loads((folder / DESCRIPTION).read_bytes())
        if not isinstance(description, dict):
            raise ValueError("not a JSON object")
        version = description["format_version"]
        if isinstance(version, int) and version != FORMAT_VERSION:
            raise InputError(
                f"{folder / DESCRIPTION}: has format {version}, and this torchx_ops reads format "
                f"{FORMAT_VERSION}; upgrade torchx_ops"
            )
        check(description)
        if not _WEIGHTS.fullmatch(name := description["weights"]):
            raise ValueError(f"{name!r} is no name for weights")
        content = (folder / name).read_bytes()
        if hashlib.sha256(content).hexdigest() != description["weights_sha256"]:
            raise InputError(
                f"{folder / name}: damaged, or from another run: its hash is not the "
                f"'weights_sha256' in {DESCRIPTION}"
            )
    return Checkpoint(description, content)


def write(
    folder: Path,
    description: dict[str, Any],
    weights: dict[str, Tensor],
    step: int,
    optimizer_state: dict[int, dict[str, Tensor]] | None,
) -> None:
    """Without the optimizer's state, these are the run's final weights."""
    tensors = {
        f"{_OPTIMIZER}{index}.{key}": x
        for index, state in (optimizer_state or {}).items()
        for key, x in state.items()
    }
    content = safetensors.torch.save(
        {name: x.cpu().contiguous() for name, x in (weights | tensors).items()}
    )
    name = _FINAL if optimizer_state is None else f"checkpoint-{step}.safetensors"
    header = {
        "format_version": FORMAT_VERSION,
        "weights": name,
        "weights_sha256": hashlib.sha256(content).hexdigest(),
    }
    replace(folder / name, content)
    replace(folder / DESCRIPTION, (json.dumps(header | description, indent=1) + "\n").encode())
    for path in folder.iterdir():
        if path.name != name and _WEIGHTS.fullmatch(path.name.removesuffix(".partial")):
            path.unlink()


def replace(path: Path, content: bytes) -> None:
    """The file has its old content or its new, even after a power cut."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    with _descriptor(path.parent) as folder:
        os.fsync(folder)


def _describes_a_run(path: Path) -> bool:
    return path.is_file() and b'"weights_sha256"' in path.read_bytes()


def check_usable(folder: Path, resume: bool, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder}: is a file; name a folder")
    names = [path.name for path in folder.iterdir()]
    if not (_describes_a_run(folder / DESCRIPTION) or _BEFORE_FIRST_CHECKPOINT.issuperset(names)):
        why = f" (its {DESCRIPTION} has no 'weights_sha256')" * (DESCRIPTION in names)
        raise InputError(f"{folder}: already exists, and is not a run{why}; name another folder")
    if names and not (resume or overwrite):
        raise InputError(
            f"{folder}: already exists; add --resume or --overwrite, or name another folder"
        )


@contextmanager
def claim(folder: Path, resume: bool, overwrite: bool) -> Iterator[None]:
    """Makes the folder, and keeps other trainings out. Only a run's own files are overwritten."""
    check_usable(folder, resume, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    with _descriptor(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{folder}: another training is writing to it") from None
        except OSError:  # some network file systems have no locks
            pass
        # run.json goes last, since it is what marks the other files as a run's.
        for path in sorted(folder.iterdir(), key=lambda path: path.name == DESCRIPTION):
            if overwrite and _OURS.fullmatch(path.name):
                path.unlink()
        yield


@contextmanager
def _descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
