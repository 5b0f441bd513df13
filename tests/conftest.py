"""What all tests share: a private cache, the `gpu` mark and the `device` fixture."""

import os
import shutil
import tempfile

import pytest

import opbuild


def pytest_configure(config):
    # Workers and child processes inherit the variable, so one run builds each op once.
    if not os.environ.get("OPBUILD_CACHE_DIR"):
        folder = os.environ["OPBUILD_CACHE_DIR"] = tempfile.mkdtemp(prefix="opbuild-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A device type, with the process's accelerator set to match."""
    from opbuild.accelerators.cpu import CpuAccelerator
    from opbuild.accelerators.cuda import CudaAccelerator

    before = opbuild.get_accelerator()
    opbuild.set_accelerator({"cpu": CpuAccelerator, "cuda": CudaAccelerator}[request.param]())
    yield request.param
    opbuild.set_accelerator(before)
