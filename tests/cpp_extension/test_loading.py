"""`load` and `load_inline` take what torch's take, and give what they give."""

import copy
import importlib
import inspect
import pickle
import subprocess
import sys
import types

import pytest
import torch
import torch.utils.cpp_extension as torchs

from opbuild import cpp_extension
from opbuild.errors import InputError, UnsupportedError
from opbuild.jit.shipping import torch_spec
from tests.cpp_extension.sources import module
from tests.jit.project import script


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TORCH_EXTENSIONS_DIR", raising=False)


@pytest.mark.parametrize(
    "name",
    ["load", "load_inline", "CppExtension", "CUDAExtension", "include_paths", "library_paths"],
)
def test_signatures_are_torchs(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(m, name)).parameters.values()
        ]
        for m in (cpp_extension, torchs)
    )
    assert ours[: len(theirs)] == theirs


def test_other_names_are_torchs_own():
    from opbuild.cpp_extension import ROCM_HOME, get_default_build_root

    assert (ROCM_HOME, get_default_build_root) == (torchs.ROCM_HOME, torchs.get_default_build_root)
    assert cpp_extension.include_paths() == torchs.include_paths()
    assert cpp_extension.library_paths() == torchs.library_paths()
    assert not hasattr(cpp_extension, "nonesuch")


def test_a_rocm_torch_keeps_its_own_builds(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    monkeypatch.delitem(vars(cpp_extension), "load", raising=False)
    assert cpp_extension.load is torchs.load


def test_flags_are_read_as_a_shell_would_and_the_module_imports_by_name(tmp_path):
    script(tmp_path / "my headers/value.h", "#define VALUE (A + B)\n")
    script(tmp_path / "habits.cpp", module('"is", VALUE, TEXT', '#include "value.h"'))
    script(tmp_path / "exports.map", "{ global: PyInit_*; local: *; };")
    arguments = {
        "extra_cflags": ["-DA=1 -DB=2", "", """-DTEXT='"two words; $$HOME"'"""],
        "extra_include_paths": [" my headers "],
        "extra_ldflags": ["-lm -Wl,--version-script=exports.map"],
    }
    first = cpp_extension.load("habits", "habits.cpp", **arguments)
    assert (first.value(), first.__name__) == ((3, "two words; $HOME"), "habits")
    assert importlib.import_module("habits") is first
    assert pickle.loads(pickle.dumps(first)) is first is copy.deepcopy(first)
    script(tmp_path / "my headers/value.h", "#define VALUE (A * B)\n")
    second = cpp_extension.load("habits", [tmp_path / "habits.cpp"], **arguments)
    assert (first.value()[0], second.value()[0]) == (3, 2)
    assert importlib.import_module("habits") is second


def test_a_module_of_the_same_name_is_not_replaced(tmp_path, monkeypatch):
    package = types.ModuleType("namesake")
    monkeypatch.setitem(sys.modules, "namesake", package)
    source = script(tmp_path / "k.cpp", module('"i", 4'))
    assert cpp_extension.load("namesake", [source]).value() == 4
    assert sys.modules["namesake"] is package


@pytest.mark.parametrize("how", ["argument", "variable"])
def test_the_build_directory_gets_the_library(tmp_path, monkeypatch, how):
    folder = tmp_path / "root/placed"
    if how == "variable":
        monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(folder.parent))
    given = folder if how == "argument" else None
    source = script(tmp_path / "k.cpp", module('"i", 5'))
    path = cpp_extension.load("placed", source, build_directory=given, is_python_module=False)
    assert (folder / "placed.so").samefile(path)
    assert [file.name for file in folder.iterdir()] == ["placed.so"]


def test_a_library_without_a_module_says_so(tmp_path):
    source = script(tmp_path / "k.cpp", "int unused() { return 1; }")
    with pytest.raises(ImportError, match="is_python_module=False"):
        cpp_extension.load("moduleless", [source])


def test_a_standalone_program_runs(tmp_path):
    text = "#include <c10/util/ThreadLocalDebugInfo.h>\n"
    text += "int main() { return c10::ThreadLocalDebugInfo::current() ? 1 : 7; }"
    source = script(tmp_path / "main.cpp", text)
    program = cpp_extension.load(
        "program", [source], build_directory="out", is_python_module=False, is_standalone=True
    )
    assert program == str(tmp_path / "out/program")
    assert subprocess.run([program], env={}).returncode == 7


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"name": "a/b"}, InputError, "name"),
        ({"is_standalone": True}, ValueError, "is_python_module=False"),
        ({"extra_cflags": [3]}, InputError, "extra_cflags"),
        ({"sources": ["k.cu"], "with_cuda": False}, InputError, "with_cuda"),
        ({"sources": ["k.sycl"]}, UnsupportedError, "XPU"),
        ({"with_sycl": True}, UnsupportedError, "XPU"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        cpp_extension.load(**{"name": "bad", "sources": ["k.cpp"], **arguments})


def test_nvcc_follows_cc_and_edits_to_torchs_common_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    monkeypatch.setenv("CC", "ccache gcc-12")
    kept = [flag for flag in torchs.COMMON_NVCC_FLAGS if "HALF2" not in flag]
    monkeypatch.setattr(torchs, "COMMON_NVCC_FLAGS", [*kept, "-lineinfo"])
    none = dict.fromkeys(("include_paths", "cxx_args", "nvcc_args", "ldflags"), ())
    spec = torch_spec.spec_of("k", ["k.cu"], **none, cuda=True, flags_start=tmp_path)
    assert spec.nvcc_args == ("-U__CUDA_NO_HALF2_OPERATORS__", "-lineinfo", "-ccbin", "gcc-12")


INLINE = """
torch::Tensor twice(torch::Tensor x) {
  TORCH_CHECK_INDEX(x.dim() == 1, "wants a vector");
  return x * FACTOR;
}
"""


def test_inline_functions_are_bound_with_their_docstrings():
    sources = [INLINE]
    op = cpp_extension.load_inline(
        "inline_twice", sources, None, None, {"twice": 'Is "2×".\nTruly.'}, ["-O0 -DFACTOR=2"]
    )
    assert op.twice(torch.ones(2)).tolist() == [2, 2]
    assert 'Is "2×".\nTruly.' in op.twice.__doc__
    with pytest.raises(IndexError, match="wants a vector"):
        op.twice(torch.ones(2, 2))
    assert sources == [INLINE]
    assert pickle.loads(pickle.dumps(op)) is op


def test_inline_text_without_implicit_headers_sees_the_build_directory(tmp_path):
    script(tmp_path / "build/value.h", "#ifndef TORCH_CHECK\n#define VALUE 6\n#endif\n")
    text = module(before='#include "value.h"')
    op = cpp_extension.load_inline("bare", text, build_directory="build", no_implicit_headers=True)
    assert op.value() == 6


CUDA = """
__global__ void fill(float* x) { x[threadIdx.x] = threadIdx.x * FACTOR; }
void count(torch::Tensor x) { fill<<<1, x.numel()>>>(x.data_ptr<float>()); }
"""


@pytest.mark.gpu
def test_inline_cuda_runs():
    op = cpp_extension.load_inline(
        "inline_count",
        "void count(torch::Tensor x);",
        CUDA,
        functions="count",
        extra_cflags=["-O0"],
        extra_cuda_cflags=["--fmad false -DFACTOR=2"],
    )
    op.count(x := torch.zeros(3, device="cuda"))
    assert x.tolist() == [0, 2, 4]
