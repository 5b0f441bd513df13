"""Sources written for torch's own loaders build as they are."""

import pytest
import torch

from opbuild.errors import BuildError
from tests.jit.project import script

LIBRARY = """#include <torch/library.h>
int64_t add(int64_t x) { return x + %d; }
#define DEFINE(name, m) TORCH_LIBRARY(name, m)
namespace nested { DEFINE(existing, m) { m.def("add", &add); } }
"""


UNMACROED = "#include <c10/macros/Export.h>\nnamespace a { [[gnu::used]] static int %s; }\n"


STABLE = """#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
int64_t count(torch::stable::Tensor x) { return x.numel(); }
STABLE_TORCH_LIBRARY(existing_stable, m) { m.def("count(Tensor x) -> int"); }
STABLE_TORCH_LIBRARY_IMPL(existing_stable, CPU, m) { m.impl("count", TORCH_BOX(&count)); }
"""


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
