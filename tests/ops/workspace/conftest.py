"""Ops for the device under test, and a workspace that starts empty."""

import pytest
import torch

import opbuild
from opbuild.accelerators.cpu import CpuAccelerator
from opbuild.models.inference import workspace as shared
from opbuild.ops.workspace import scratch


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    vars(shared._shared).update(vars(shared._State()))
    scratch._arenas.clear()


@pytest.fixture(params=["native", "portable"])
def portable(request):
    return request.param == "portable"


@pytest.fixture
def workspace(device):
    return opbuild.load_op("workspace")


@pytest.fixture
def cpu():
    before = opbuild.get_accelerator()
    opbuild.set_accelerator(CpuAccelerator())
    yield "cpu"
    opbuild.set_accelerator(before)
