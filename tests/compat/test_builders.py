"""DeepSpeed's builders move over by one import."""

import pytest
import torch

import opbuild
from opbuild.jit import targets
from tests.jit.project import script

ADAM_HEADER = """#include <torch/extension.h>
#if !defined(__AVX512__) && !defined(__AVX256__) && !defined(__SCALAR__)
#error no SIMD width
#endif
"""


ADAM = """#include "step.h"
#include <omp.h>
torch::Tensor step(torch::Tensor x) {
  TORCH_CHECK(x.dim() == 1, "wants a vector");
  return x * RATE + (omp_get_max_threads() > 0);
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("step", &step);
  m.attr("text") = TEXT;
}
"""


ADAM_BUILDER = r"""
from opbuild.compat import TorchCPUOpBuilder

class StepBuilder(TorchCPUOpBuilder):
    BUILD_VAR = "DS_BUILD_STEP"
    NAME = "step"

    def __init__(self):
        super().__init__(name=self.NAME)

    def absolute_name(self):
        return f"library.ops.{self.NAME}_op"

    def sources(self):
        return ["csrc/step/step.cpp"]

    def include_paths(self):
        return ["csrc/includes"]

    def libraries_args(self):
        return [*super().libraries_args(), "m"]

    def cxx_args(self):
        return [*super().cxx_args(), "", "-O0 -DRATE=3", r'-DTEXT=\"quoted\"']
"""


def test_a_deepspeed_builder_and_its_pybind_source_move_over(tmp_path, monkeypatch):
    script(tmp_path / "csrc/includes/step.h", ADAM_HEADER)
    script(tmp_path / "csrc/step/step.cpp", ADAM)
    names = {"__file__": str(tmp_path / "op_builder/cpu/step.py")}
    exec(ADAM_BUILDER, names)
    builder = names["StepBuilder"]()
    op = builder.load(verbose=False)
    assert (op.step(torch.ones(2)).tolist(), op.text, builder.jit_mode) == ([4, 4], "quoted", True)
    with pytest.raises(RuntimeError, match="wants a vector"):
        op.step(torch.ones(2, 2))
    monkeypatch.setenv("OPBUILD_NO_JIT", "1")
    assert names["StepBuilder"]().load() is op


def test_deepspeeds_helpers(monkeypatch):
    class AmpereBuilder(opbuild.compat.CUDAOpBuilder):
        NAME = "ampere"

        def sources(self):
            return ["kernel.cu"]

        def filter_ccs(self, ccs):
            return [cc for cc in (cc.split(".") for cc in ccs) if int(cc[0]) >= 8]

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;8.0;9.0a+PTX")
    builder = AmpereBuilder()
    assert builder.compute_capability_args() == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90a,code=compute_90a",
    ]
    assert builder.spec().cuda_archs == ("8.0", "9.0a+PTX")
    assert "-DBF16_AVAILABLE" in builder.spec().nvcc_args
    assert "-U__CUDA_NO_BFLOAT16_CONVERSIONS__" in builder.spec().nvcc_args
    members = {"MIN_COMPUTE_CAPABILITY": 9, "sources": AmpereBuilder.sources}
    newer = type("NewerBuilder", (opbuild.compat.CUDAOpBuilder,), members)("newer")
    assert newer.spec().cuda_archs == ("9.0a+PTX",)
    assert "9.0" in targets.parse_archs(opbuild.compat.get_default_compute_capabilities())
    assert builder.has_function("cos", ["m"])
    assert not builder.has_function("nonesuch", ["m"])
    assert builder.command_exists("nonesuch|sh")
    assert not builder.command_exists("sh; true")
    assert "not on PATH" in builder.error_log
    assert builder.strip_empty_entries(["", "-g"]) == ["-g"]
    assert not builder.is_rocm_pytorch()
    assert opbuild.compat.installed_cuda_version() >= (12, 0)
    monkeypatch.setattr(targets, "cpu_features", lambda: {"avx2"})
    assert builder.simd_width() == "-D__AVX256__"
