"""`make compat`: builds one wheel from an sdist, and tests it on several releases of torch."""

import os
import shutil
import subprocess
import sys

import native_build
from tests.reviews import write_imdb

FOLDER = native_build.ROOT / "build/compat"
RELEASES = {"oldest": "torch==2.11.*", "cpu": "torch==2.13.0", "newest": "torch"}
TESTS = ("tests/ops", "tests/nn", "-m", "not (slow or emulated)", "-k", "not test_kernels_pass_on")


def run(*command, cwd=native_build.ROOT):
    environment = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}
    return subprocess.run(command, cwd=cwd, env=environment, check=True)


def build_wheel(outside):
    run(sys.executable, "setup.py", "--quiet", "sdist", "--dist-dir", outside)
    (sdist,) = outside.glob("*.tar.gz")
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--quiet",
        "--no-build-isolation",
        "--no-deps",
        sdist,
        cwd=outside,
    )
    return next(outside.glob("*.whl"))


def passes(name, wheel, outside):
    """From a folder that has the tests, but not the package's source."""
    python = FOLDER / name / "bin/python"
    if not python.exists():
        run(sys.executable, "-m", "venv", FOLDER / name)
    install = (python, "-m", "pip", "install", "--quiet")
    run(
        *install,
        "--upgrade",
        RELEASES[name],
        wheel,
        "pytest",
        "pytest-xdist",
        "hypothesis",
        "pytorch-crf",
        "ninja",
    )
    run(*install, "--force-reinstall", "--no-deps", wheel)
    try:
        training = "train classifier reviews --out run --overwrite --width 8 --epochs 1"
        run(python.with_name("torchx-ops"), *training.split(), cwd=outside)
        run(python, "-m", "pytest", "-q", "-n2", "-W", "ignore", "--tb=short", *TESTS, cwd=outside)
    except subprocess.CalledProcessError:
        return False
    return True


def main(names):
    outside = FOLDER / "outside"
    shutil.rmtree(outside, ignore_errors=True)
    shutil.copytree(native_build.ROOT / "tests", outside / "tests")
    for name in ("pyproject.toml", "native_build.py"):
        shutil.copy(native_build.ROOT / name, outside)
    write_imdb(outside / "reviews")
    wheel = build_wheel(outside)
    verdicts = {name: passes(name, wheel, outside) for name in names}
    for name, passed in verdicts.items():
        print(f"{RELEASES[name]:<16}{'passed' if passed else 'FAILED'}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main(sys.argv[1:] or RELEASES)
