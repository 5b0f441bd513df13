"""Ops from strings."""

import pytest
import torch

import opbuild
from opbuild.errors import CompileError, InputError
from tests.jit.project import script


def test_inline_text_is_rebuilt_when_a_cell_changes():
    for value in (1, 2, 1):
        op = opbuild.load_inline("cell", f"int answer() {{ return {value}; }}", functions="answer")
        assert op.answer() == value


def test_inline_text_is_judged_by_its_code_and_not_by_its_comments(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    cpp = """// Unlike at::add, and unlike device(), which is below.
    const char* host() { return "torch::Tensor"; }"""
    cuda = "int device() { return 2; }\nint own() { return 3; }\nOPBUILD_EXPORT(own);"
    op = opbuild.load_inline("both", cpp, cuda, ["host", "device", "own"])
    assert (op.host(), op.device(), op.own()) == ("torch::Tensor", 2, 3)
    assert opbuild.load_inline("plain", cpp, functions="host").__file__.endswith("/opbuild_op.so")


def test_inline_text_loads_from_a_bundle_with_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBUILD_CACHE_DIR", str(tmp_path / "bundle"))
    op = opbuild.load_inline("cell", "int answer() { return 5; }", functions="answer")
    monkeypatch.setenv("OPBUILD_PREBUILT", str(tmp_path / "bundle"))
    monkeypatch.setenv("OPBUILD_CACHE_DIR", str(script(tmp_path / "a file", "")))
    assert opbuild.load_inline("cell", "int answer() { return 5; }", functions="answer") is op


@pytest.mark.parametrize(
    "wrong", [{"extra_cflags": "-O3"}, {"extra_include_paths": "."}, {"cuda_sources": [b""]}]
)
def test_an_inline_argument_of_the_wrong_type_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        opbuild.load_inline("cell", "int f();", **wrong)


def test_inline_errors_give_the_line_of_the_string():
    with pytest.raises(CompileError, match=r"^cpp_sources:2:.*oops"):
        opbuild.load_inline("cell", "\nint answer() { return oops; }", functions="answer")
    with pytest.raises(InputError, match="not a function's name"):
        opbuild.load_inline("cell", "int f();", functions=["f); system("])


@pytest.mark.gpu
def test_inline_text_for_torchs_api_launches_on_the_gpu():
    cuda = """
    #include <c10/cuda/CUDAException.h>
    #include <c10/cuda/CUDAStream.h>
    __global__ void fill(float* x) { x[threadIdx.x] = threadIdx.x; }
    torch::Tensor iota(torch::Tensor x) {
      fill<<<1, x.numel(), 0, c10::cuda::getCurrentCUDAStream()>>>(x.data_ptr<float>());
      C10_CUDA_KERNEL_LAUNCH_CHECK();
      return x;
    }"""
    op = opbuild.load_inline("iota", "torch::Tensor iota(torch::Tensor x);", cuda, ["iota"])
    assert op.iota(torch.empty(3, device="cuda")).tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="CUDA error"):
        op.iota(torch.empty(5000, device="cuda"))
