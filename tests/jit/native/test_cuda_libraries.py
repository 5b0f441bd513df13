"""NVIDIA's libraries link and load from wheels, which have no unversioned names."""

import os
import subprocess

import pytest

import opbuild
from opbuild.jit.native import toolchain
from tests.jit.project import script


def test_a_wheels_library_links_and_loads_wherever_the_wheel_then_lies(cuda_project, tmp_path):
    major = toolchain.find_toolkit().version[0]
    wheel = tmp_path / f"site/nvidia/cu{major}"
    script(wheel / "include/blas.h", 'extern "C" int blas();\n')
    source = script(wheel / "lib/blas.c", "int blas(void) { return 5; }")
    name = f"libstandin.so.{major}"
    command = ["gcc", "-shared", "-fPIC", source, f"-Wl,-soname,{name}", "-o", name]
    subprocess.run(command, cwd=source.parent, check=True)
    cuda_project.header.write_text("#include <blas.h>\n#define VALUE blas()\n")

    def load(site, **variables):
        path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
        return cuda_project.load({"PYTHONPATH": path, **variables}, extra_ldflags=["-lstandin"])

    assert load(tmp_path / "site") == 5
    elsewhere = (tmp_path / "site").rename(tmp_path / "elsewhere")
    bundle = cuda_project.cache.rename(tmp_path / "bundle")
    assert load(elsewhere, OPBUILD_PREBUILT=bundle, OPBUILD_NO_JIT=1, PATH="") == 5


@pytest.mark.gpu
def test_cublas_computes():
    import torch

    text = """
#include <cublas_v2.h>
double norm2(opbuild::Tensor x) {
  cublasHandle_t handle;
  float result = 0;
  cublasCreate(&handle);
  cublasSnrm2(handle, x.numel(), x.data<float>(), 1, &result);
  cublasDestroy(handle);
  return result;
}
"""
    op = opbuild.load_inline("norm2", None, text, "norm2", extra_ldflags=["-lcublas"])
    assert op.norm2(torch.tensor([3.0, 4.0], device="cuda")) == pytest.approx(5)
