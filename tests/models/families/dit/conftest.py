import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
from diffusers.models import normalization


@pytest.fixture
def inference(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.fixture
def stock_calls():
    """Names the norms and the attention that a model's blocks still leave to torch."""
    norms = (torch.nn.LayerNorm, torch.nn.RMSNorm, normalization.RMSNorm)

    @contextlib.contextmanager
    def watch(model):
        calls = set()

        def note(frame, event, function):
            if event == "c_call" and function is F.scaled_dot_product_attention:
                calls.add("attention")
            elif event == "call" and frame.f_code.co_name == "forward":
                module = frame.f_locals.get("self")
                calls.update([type(module).__name__] if module in inside else [])

        inside = {
            m for path, m in model.named_modules() if isinstance(m, norms) and "blocks" in path
        }
        # A hook or a mode would make the blocks step aside.
        sys.setprofile(note)
        try:
            yield calls
        finally:
            sys.setprofile(None)

    return watch
