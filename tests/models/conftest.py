"""Graphs that are really captured and replayed, and new releases of the libraries."""

import inspect
import textwrap

import pytest
import torch

import opbuild
from opbuild.models.fused import forward
from tests.models.replaying import ReplayingAccelerator


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def graph_device(request, monkeypatch):
    """A device type that has graphs: CUDA's own, or the CPU with the replaying accelerator."""
    before = opbuild.get_accelerator()
    if request.param == "cpu":
        accelerator = ReplayingAccelerator()
        # transformers asks this before it reads a mask on the host.
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", accelerator.is_capturing)
        # A real capture is no dispatch mode, so the fused blocks must not step aside for this one.
        observed = forward._observed
        monkeypatch.setattr(
            forward, "_observed", lambda: not accelerator.is_capturing() and observed()
        )
        opbuild.set_accelerator(accelerator)
    else:
        # TF32 would blur the comparisons between different kernels.
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        opbuild.set_accelerator("cuda")
    with torch.no_grad():
        yield request.param
    opbuild.set_accelerator(before)


@pytest.fixture
def release(monkeypatch):
    """Edit a function's text, and define it again in its own module, as a later release would."""

    def edit(owner, name, *changes):
        function = getattr(owner, name)
        text = textwrap.dedent(inspect.getsource(function))
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        scope = {}
        exec("from __future__ import annotations\n" + text, function.__globals__, scope)
        monkeypatch.setattr(owner, name, scope[name])

    return edit
