import re

import pytest

from torchx_ops.check import cases
from torchx_ops.cli import main
from torchx_ops.ops import masked_softmax


def test_check_passes_and_notices_a_wrong_kernel(capsys, monkeypatch):
    monkeypatch.setattr(cases, "CASES", cases.SMALL_CASES)
    assert main(["check"]) == 0
    assert re.search(
        r"CPU kernels: \w+.*\bcpu\n  attention +ok", capsys.readouterr().out, re.DOTALL
    )
    monkeypatch.setattr(masked_softmax.OP, "_dispatch", lambda x, *_: x.softmax(-1))
    with pytest.raises(SystemExit, match="the check failed"):
        main(["check"])
    assert re.search(r"masked_softmax +FAILED: .*\n  dropout +ok", capsys.readouterr().out)
