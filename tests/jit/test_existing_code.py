"""Sources and builders written for torch's cpp_extension or for DeepSpeed build unchanged."""

import pytest
import torch

import opbuild
from opbuild.errors import BuildError, CompileError, InputError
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
LIBRARY = """#include <torch/library.h>
int64_t add(int64_t x) { return x + %d; }
#define DEFINE(name, m) TORCH_LIBRARY(name, m)
namespace nested { DEFINE(existing, m) { m.def("add", &add); } }
"""
# The symbol that one of torch's macros leaves, without the time that its header takes.
UNMACROED = "#include <c10/macros/Export.h>\nnamespace a { [[gnu::used]] static int %s; }\n"
STABLE = """#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
int64_t count(torch::stable::Tensor x) { return x.numel(); }
STABLE_TORCH_LIBRARY(existing_stable, m) { m.def("count(Tensor x) -> int"); }
STABLE_TORCH_LIBRARY_IMPL(existing_stable, CPU, m) { m.impl("count", TORCH_BOX(&count)); }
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


def test_a_torch_library_source_registers_its_ops_and_cannot_do_so_twice(project, monkeypatch):
    builder = project.builder(monkeypatch, cxx_args=["-O0"])
    project.source.write_text(LIBRARY % 1)
    assert builder.load().add(1) == torch.ops.existing.add(1) == builder.load().add(1) == 2
    # The same namespace from a source that is quick to compile. Loading it would abort.
    project.source.write_text(UNMACROED % "TORCH_LIBRARY_static_init_existing")
    with pytest.raises(BuildError, match="restart Python"):
        builder.load()


@pytest.mark.parametrize("stripped", [False, True])
def test_a_namespace_that_another_loader_defined_is_refused(project, monkeypatch, stripped):
    theirs = torch.library.Library(f"theirs{stripped:d}", "DEF")
    source = UNMACROED % f"STABLE_TORCH_LIBRARY_static_init_{theirs.ns}"
    project.source.write_text(source + f"#if 0\nTORCH_LIBRARY({theirs.ns}, m)\n#endif\n" * stripped)
    with pytest.raises(BuildError, match=rf"torch\.ops\.{theirs.ns}, as another library"):
        project.builder(monkeypatch, extra_ldflags=["-s"] * stripped).load()


def test_an_edited_fragment_is_refused_and_another_ops_is_not(project, monkeypatch):
    builder = project.builder(monkeypatch)
    project.source.write_text(UNMACROED % "TORCH_LIBRARY_FRAGMENT_static_init_in_parts_2")
    builder.load()
    project.source.write_text(UNMACROED % "TORCH_LIBRARY_FRAGMENT_static_init_in_parts_3")
    with pytest.raises(BuildError, match=r"torch\.ops\.in_parts,"):
        builder.load()
    assert type(builder)("another").load() is torch.ops


def test_a_stable_abi_source_builds(project, monkeypatch):
    project.source.write_text(STABLE)
    project.builder(monkeypatch, cxx_args=["-O0"]).load()
    assert torch.ops.existing_stable.count(torch.ones(2, 3)) == 6


def test_a_plain_c_library_comes_back_as_a_ctypes_handle(project, monkeypatch):
    project.source.write_text('extern "C" int answer() { return 42; }')
    assert project.builder(monkeypatch).load().answer() == 42


def test_torch_hidden_from_the_guess_gets_a_hint(project):
    project.header.write_text("#define HEADER <torch/library.h>\n#include HEADER\n")
    assert "links_torch()" in project.error()


def test_cuda_and_cpp_sources_link_together_with_separate_device_code(cuda_project):
    folder = cuda_project.source.parent
    kernel = "extern __device__ int far();\n__global__ void k(int* x) { *x = far(); }\n"
    cuda_project.source.write_text(f"{kernel}int seven() {{ return 7; }}\n")
    script(folder / "far.cu", "__device__ int far() { return 1; }\n")
    binding = "#include <opbuild/op.h>\nint seven();\nOPBUILD_EXPORT_AS(answer, seven);\n"
    sources = [cuda_project.source, folder / "far.cu", script(folder / "bind.cpp", binding)]
    assert cuda_project.load(sources=sources, nvcc_args=["-rdc=true"]) == 7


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
