"""What all tests share: a private cache, the `gpu` mark, devices and sample projects."""

import os
import shutil
import tempfile

import pytest

import opbuild
from tests import tools
from tests.jit.project import Project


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


@pytest.fixture
def nvcc():
    return tools.nvcc()


@pytest.fixture(scope="session")
def nvrtc():
    return tools.nvrtc()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def cuda_project(tmp_path, nvcc):
    return Project(tmp_path, ".cu")


@pytest.fixture(params=["project", "cuda_project"], ids=[".cpp", ".cu"])
def either_project(request):
    return request.getfixturevalue(request.param)
