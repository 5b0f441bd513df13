"""examples/demo.py, which `make demo` runs."""

import dataclasses
import logging

import pytest

from examples import demo


@pytest.fixture(autouse=True)
def _logging_restored(monkeypatch):
    logger = logging.getLogger("opbuild")
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    level = logger.level
    yield
    logger.setLevel(level)


def test_the_demo_checks_and_times_every_op(device, capsys):
    assert demo.main() == 0
    shown = capsys.readouterr().out
    assert shown.count("×") == 7 and "Every result matches" in shown


def test_the_demo_fails_on_a_wrong_result(device, capsys, monkeypatch):
    case = list(demo.cases(device, demo.torch.float32))[1]
    wrong = dataclasses.replace(case, ours=lambda op, q, k, v: op.attention(q, v, k))
    monkeypatch.setattr(demo, "cases", lambda *_: [wrong])
    assert demo.main() == 1
    assert "These differ from torch: attention (cross-attention)" in capsys.readouterr().out
