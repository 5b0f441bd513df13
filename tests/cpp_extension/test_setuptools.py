"""`BuildExtension` honours what torch's honours."""

import os
import shutil
import sys
import sysconfig

import pytest
import torch
from setuptools import Distribution, Extension

from opbuild import cpp_extension
from opbuild.cpp_extension import BuildExtension, CppExtension
from opbuild.jit import torch_install
from tests.cpp_extension.sources import module
from tests.jit.project import script
from tests.package.test_install import run

pytestmark = pytest.mark.filterwarnings("ignore:setup.py install is deprecated")

MACROS = ("FROM_CFLAGS", "FROM_CPPFLAGS", "FROM_OPTION", "FROM_EXTENSION", "UNDONE", "NDEBUG")
SEEN = "".join(f'#ifdef {name}\n" {name}"\n#endif\n' for name in MACROS)
SOURCE = module(
    '"sii", seen, HEADER, from_archive() + __cplusplus % 100',
    f'#include <option.h>\nint from_archive();\nstatic const char* seen = ""\n{SEEN};',
)
SETUP = """
import os, setuptools
from {} import BuildExtension, CppExtension

macros = dict(define_macros=[("FROM_EXTENSION", None), ("UNDONE", "1")], undef_macros=["UNDONE"])
setuptools.setup(
    name="k",
    py_modules=[],
    ext_modules=[CppExtension("k", ["k.cpp"], extra_compile_args={{"cxx": ["-g0"]}}, **macros)],
    cmdclass={{"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)}},
)
"""


def build(*extensions, command=BuildExtension):
    built = command(Distribution({"ext_modules": list(extensions), "script_name": "setup.py"}))
    built.build_lib = "out"
    built.ensure_finalized()
    built.run()
    return built


def value_of(name, folder):
    return run(sys.executable, "-c", f"import {name}; print({name}.value())", cwd=folder, **LIBS)


LIBS = {"LD_LIBRARY_PATH": f"{torch.__path__[0]}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_variables_and_options_give_what_torch_gives(tmp_path):
    script(tmp_path / "k.cpp", SOURCE)
    script(tmp_path / "headers/option.h", "#define HEADER 3\n")
    script(tmp_path / "libs/a.cpp", "int from_archive() { return 400; }")
    run("sh", "-c", "c++ -fPIC -c a.cpp && ar r liba.a a.o", cwd=tmp_path / "libs")
    variables = {
        "CFLAGS": f"{sysconfig.get_config_var('CFLAGS')} -DFROM_CFLAGS",
        "CPPFLAGS": "-DFROM_CPPFLAGS -std=c++14",
        "LDFLAGS": "-Llibs",
        "PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
    }
    got = []
    for home in ("torch.utils.cpp_extension", "opbuild.cpp_extension"):
        script(tmp_path / "setup.py", SETUP.format(home))
        options = ("-b", home, "-D", "FROM_OPTION", "-I", "headers", "-l", "a")
        run(sys.executable, "setup.py", "build_ext", *options, cwd=tmp_path, **variables)
        assert os.listdir(home) == ["k.so"]
        got.append(value_of("k", tmp_path / home))
    assert got[0] == got[1]
    assert "FROM_CFLAGS FROM_CPPFLAGS FROM_OPTION FROM_EXTENSION" in got[1]


def test_a_subclass_can_hook_each_extension_and_others_are_built_too(tmp_path):
    class Hooked(BuildExtension):
        def build_extension(self, ext):
            ext.define_macros.append(("VALUE", "8"))
            super().build_extension(ext)

    script(tmp_path / "k.cpp", module())
    script(tmp_path / "broken.cpp", "not C++")
    only_c = module('"i", new', "static int new = VALUE;").replace("nullptr", "0")
    script(tmp_path / "c.c", only_c.replace("PyObject*, PyObject*", "PyObject* a, PyObject* b"))
    plain = Extension("c", ["c.c"], define_macros=[("TORCH_EXTENSION_NAME", "c")])
    optional = CppExtension("broken", ["broken.cpp"], optional=True)
    build(optional, CppExtension("k", ["k.cpp"], py_limited_api=True), plain, command=Hooked)
    assert (tmp_path / "out/k.abi3.so").is_file()
    assert (value_of("k", tmp_path / "out"), value_of("c", tmp_path / "out")) == ("8\n", "8\n")


def test_a_second_checkout_compiles_nothing(project, monkeypatch):
    project.builder(monkeypatch)
    for checkout in ("first", "second"):
        monkeypatch.chdir(script(project.folder / checkout / "k.cpp", module('"i", 1')).parent)
        build(CppExtension("k", ["k.cpp"], include_dirs=["."], library_dirs=["."]))
        assert (project.compiles, len(os.listdir("out"))) == (1, 1)


def test_shared_lists_stay_as_they_were():
    shared = ["include"]
    assert CppExtension("k", [], include_dirs=shared).include_dirs[0] == "include"
    assert shared == ["include"]


def test_a_cuda_extension_raises_torchs_error_where_torch_has_no_cuda(monkeypatch):
    monkeypatch.setattr(torch_install, "cuda_version", lambda: None)
    with pytest.raises(OSError, match="without CUDA"):
        cpp_extension.CUDAExtension("k", ["k.cu"])


def test_a_cuda_extension_finds_a_toolkit_that_torch_does_not(nvcc, monkeypatch):
    from opbuild.jit.native.toolchain import find_toolkit

    version = find_toolkit().version
    monkeypatch.setattr(torch_install, "cuda_version", lambda: version)
    extension = cpp_extension.CUDAExtension("k", ["k.cu"], dlink_libraries=["device"])
    assert shutil.which("nvcc", path=f"{cpp_extension.extensions.CUDA_HOME}/bin")
    assert any(os.path.isfile(f"{folder}/cuda_runtime.h") for folder in extension.include_dirs)
    assert "-ldevice" in extension.extra_compile_args["nvcc_dlink"]


DEVICE = "__device__ int twice(int x) { return 2 * x; }"
KERNEL = """
#include <cuda_runtime.h>
__device__ int twice(int x);
__managed__ int result;
__global__ void kernel() { result = twice(21); }
static int launched() { kernel<<<1, 1>>>(); cudaDeviceSynchronize(); return result; }
"""


@pytest.mark.gpu
def test_device_code_links_across_files_and_libraries(tmp_path, monkeypatch, nvcc):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    script(tmp_path / "device.cu", DEVICE)
    script(tmp_path / "k.cu", module('"i", launched()', KERNEL))
    archive = ("-arch=native", "-rdc=true", "-lib", "-Xcompiler=-fPIC", "-o", "libdevice.a")
    run(nvcc, *archive, "device.cu", cwd=tmp_path)
    options = {"library_dirs": ["."], "libraries": ["device"], "dlink_libraries": ["device"]}
    flags = {"cxx": [], "nvcc": ["-rdc=true"]}
    build(cpp_extension.CUDAExtension("k", ["k.cu"], extra_compile_args=flags, **options))
    code = "import torch, k; print(k.value())"
    assert run(sys.executable, "-c", code, cwd=tmp_path / "out") == "42\n"
