"""The fixture under which graphs are really captured and replayed."""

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
