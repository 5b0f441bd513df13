import pytest
import torch

from opbuild.models.fused import layers
from opbuild.ops.spatial import SpatialInference


@pytest.fixture
def exact_inference(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(layers, "fuses_gemms", lambda x: True)
    monkeypatch.setattr(SpatialInference, "has_epilogues", lambda op, x: True)
    with torch.no_grad():
        yield
