import pytest
import torch

from opbuild.builders.cuda._hopper_attention import HopperAttentionBuilder


@pytest.fixture(scope="module")
def hopper():
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")
    return HopperAttentionBuilder().load()
