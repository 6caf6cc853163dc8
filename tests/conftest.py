import json
import os
import sys

import hypothesis
import pytest
import torch

from tests.emulator import emulated_gpu
from torchx_ops.ops import library, routing

pytest.register_assert_rewrite("tests.ops.harness")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("seeded")


def pytest_report_header():
    return f"torchx_ops: {library.INSTRUCTION_SET} kernels, torch {torch.__version__}"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """After a fault on the device, every later test in this process would fail too."""
    if call.excinfo and torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            with item.config.pluginmanager.getplugin(
                "capturemanager"
            ).global_and_fixture_disabled():
                print(f"\n{item.nodeid}: {call.excinfo.exconly()}", file=sys.stderr, flush=True)
            os._exit(1)  # xdist reports the test, and starts another worker
    return (yield)


@pytest.fixture
def deterministic(monkeypatch):
    """Without it, a GPU sums a broadcast mask's gradient in no fixed order."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on each. A kernel's test runs on both emulated GPUs too."""
    if "device" not in metafunc.fixturenames:
        return
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    devices = ["cpu"]
    if torch.cuda.is_available():
        devices.append(pytest.param("cuda", marks=pytest.mark.cuda))
    if "kernel" in marks and "large" not in marks:
        own = [pytest.mark.emulated, *[pytest.mark.slow] * ("slow_if_emulated" in marks)]
        devices += [pytest.param(f"emulated{i}", marks=own) for i in range(2)]
    metafunc.parametrize("device", devices, indirect=True)


@pytest.fixture
def our_kernels(monkeypatch):
    """At every size, in child processes too."""
    monkeypatch.setenv("TORCHX_OPS_ROUTE", "ours")
    with routing.forced("ours"):
        yield


@pytest.fixture
def device(request, our_kernels):
    if request.param.startswith("emulated"):
        with emulated_gpu(int(request.param[-1])):
            yield "cpu"
    else:
        yield request.param


@pytest.fixture(scope="session")
def subwords_file(tmp_path_factory):
    """A WordPiece tokenizer.json that would pad and truncate, if it were let."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = ["[UNK]", "the", "happy", "##ly", *letters, *(f"##{letter}" for letter in letters)]
    pieces = {
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 99,
    }
    definition = {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 2,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "[UNK]",
        },
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {"type": "WordPiece", **pieces, "vocab": {x: i for i, x in enumerate(tokens)}},
    }
    path = tmp_path_factory.mktemp("subwords") / "tokenizer.json"
    path.write_text(json.dumps(definition))
    return path
