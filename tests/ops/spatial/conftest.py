import pytest
import torch

import opbuild
from tests.ops.spatial.exact import DTYPES, Draw


@pytest.fixture(params=DTYPES)
def draw(request, device):
    return Draw(device, request.param)


@pytest.fixture(params=["native", "portable"])
def op(request, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    loaded = opbuild.load_op("spatial_inference", portable=request.param == "portable")
    assert loaded.backend == (device if request.param == "native" else "portable")
    return loaded
