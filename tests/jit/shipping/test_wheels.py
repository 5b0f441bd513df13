"""The wheel recipe of docs/deployment.md, with the tools that authors and their users run."""

import importlib.metadata
import os
import re
import shutil
import sys
import sysconfig
import tarfile
import zipfile

import pytest

from tests import ROOT, tools
from tests.cpp_extension.sources import module
from tests.jit.project import script
from tests.package.test_install import run

SCRIPTS = sysconfig.get_path("scripts")
USE = "import torch, mylib; print(mylib.scale(torch.arange(3.0), 2.0).tolist())"


def write_documented_project(folder):
    page = (ROOT / "docs/deployment.md").read_text()
    files = re.findall(r"```\w+\n(?://|#) (pyproject\.toml|src/\S+)\n(.*?)```", page, re.DOTALL)
    assert len(files) == 4
    for name, text in files:
        script(folder / name, text)
    return folder


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """Wheels of the build's requirements that lend it this environment, as no index is in reach."""
    folder = tmp_path_factory.mktemp("index")
    for name in ("opbuild", "setuptools"):
        real = importlib.metadata.distribution(name)
        info = f"{name}-{real.version}.dist-info"
        files = {
            f"{name}.pth": f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {real.version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": real.read_text("entry_points.txt"),
            f"{info}/RECORD": "",
        }
        with zipfile.ZipFile(folder / f"{name}-{real.version}-py3-none-any.whl", "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)
    return ("--no-index", "--find-links", folder)


def pip(*arguments, cwd, **env):
    options = ("--no-deps", "--no-cache-dir", "--disable-pip-version-check")
    return run(sys.executable, "-m", "pip", *arguments, *options, cwd=cwd, **env)


def tool(name):
    return tools.require(shutil.which(name, path=SCRIPTS), f"{name}: pip install {name}")


def use(site, code=USE):
    sealed = {"OPBUILD_NO_JIT": "1", "OPBUILD_CACHE_DIR": str(site / "empty"), "PATH": ""}
    return run(sys.executable, "-c", code, cwd=site, **sealed)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, index):
    """By `uv build`, which builds the wheel from the source distribution."""
    project = write_documented_project(tmp_path_factory.mktemp("project"))
    script(project / "src/mylib/csrc/unrelated.cpp", "")
    options = ("--offline", "--no-cache", "--python", sys.executable, *index)
    # The stand-in wheels lend the packages, and PATH lends ninja's program.
    run(tool("uv"), "build", *options, cwd=project, PATH=f"{os.environ['PATH']}:{SCRIPTS}")
    return next(project.glob("dist/*.whl"))


def test_the_wheel_is_abi3_and_has_the_sources_that_the_key_needs(wheel):
    assert "-cp310-abi3-linux_" in wheel.name
    sources = {name for name in zipfile.ZipFile(wheel).namelist() if "/csrc/" in name}
    assert sources == {"mylib/csrc/scale.cpp", "mylib/csrc/grain.h"}
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as sdist:
        assert not any("opbuild_prebuilt" in name for name in sdist.getnames())


@pytest.mark.parametrize("excluded", [True, False])
def test_a_repaired_wheel_runs_from_links_into_an_open_folder(wheel, tmp_path, excluded):
    options = ("--exclude", "libgomp.so.1") if excluded else ()
    path = f"{os.path.dirname(tool('patchelf'))}:{os.environ['PATH']}"
    run(tool("auditwheel"), "repair", *options, wheel, cwd=tmp_path, PATH=path)
    (repaired,) = tmp_path.glob("wheelhouse/*-abi3-manylinux*.whl")
    zipfile.ZipFile(repaired).extractall(tmp_path / "store")
    assert (tmp_path / "store/mylib.libs").exists() != excluded
    run("chmod", "-R", "a+w", "store", cwd=tmp_path)
    run("cp", "-rs", tmp_path / "store", "site", cwd=tmp_path)
    assert use(tmp_path / "site") == "[0.0, 2.0, 4.0]\n"


BUILDERS = """
import opbuild

class Exact(opbuild.OpBuilder):
    NAME = "exact"
    def sources(self): return ["exact.cpp"]
    def include_paths(self): return ["../include"]
    def links_torch(self): return True

class Kernel(opbuild.CUDAOpBuilder):
    NAME = "kernel"
    def sources(self): return ["kernel.cu"]
"""
TABLE = """
[build-system]
requires = ["setuptools", "opbuild"]
build-backend = "setuptools.build_meta"
[project]
name = "flat"
version = "1"
[tool.setuptools]
packages = ["flat", "flat.ops"]
[tool.opbuild]
"""


def flat_project(folder, table='bundle = ["flat.ops"]', header="flat/include"):
    files = {
        "pyproject.toml": TABLE + table,
        "flat/__init__.py": "",
        "flat/ops/__init__.py": BUILDERS.replace("../include", f"../../{header}"),
        "flat/ops/exact.cpp": '#include <opbuild/op.h>\n#define NAMED "a b.tbl"\n#include NAMED\n'
        "int value() { return VALUE; }\nOPBUILD_EXPORT(value);\n",
        f"{header}/a b.tbl": "#define VALUE 3\n",
        "flat/ops/kernel.cu": '#if __CUDA_ARCH__ > 9999\n#include "later.cuh"\n#endif\n',
        "flat/ops/later.cuh": "",
    }
    for name, text in files.items():
        script(folder / name, text)
    return folder


NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "TORCH_CUDA_ARCH_LIST": ""}


@pytest.mark.parametrize("archs", ["", "8.0"])
def test_pip_builds_a_wheel_for_this_python_when_an_op_needs_it(tmp_path, index, archs):
    if archs:
        tools.nvcc()
    project = flat_project(tmp_path, f'bundle = ["flat.ops"]\ncuda-archs = "{archs}"')
    if archs:
        hook("build_wheel", project)
    else:
        pip("wheel", ".", "-w", "dist", *index, cwd=project, **NO_GPU)
    (wheel,) = project.glob("dist/*.whl")
    assert "abi3" not in wheel.name
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    built = {entry.name.partition("-")[0] for entry in site.glob("flat/ops/*/entries/*")}
    assert built == ({"exact", "kernel"} if archs else {"exact"})
    assert (site / "flat/ops/later.cuh").is_file()
    assert use(site, "from flat.ops import Exact; print(Exact().load().value())") == "3\n"


def test_a_wheel_with_gpu_code_alone_is_for_any_machine(tmp_path, nvrtc):
    flat_project(tmp_path, 'bundle = ["flat.ops"]\ncuda-archs = "8.0"')
    kernel = "class Kernel(opbuild.NVRTCOpBuilder):" + BUILDERS.rpartition("Builder):")[2]
    script(tmp_path / "flat/ops/__init__.py", f"import opbuild\n{kernel}")
    hook("build_wheel", tmp_path)
    zipfile.ZipFile(tmp_path / "dist/flat-1-py3-none-any.whl").extractall(site := tmp_path / "site")
    code = "import os; os.environ['TORCH_CUDA_ARCH_LIST'] = '8.6'; from flat.ops import Kernel"
    assert use(site, f"{code}; print(Kernel().build().name)") == "kernels.json\n"


def hook(name, project):
    code = f"from setuptools import build_meta; print(build_meta.{name}('dist'))"
    return run(sys.executable, "-c", code, cwd=project, **NO_GPU)


SETUP = """
import setuptools
from opbuild.cpp_extension import BuildExtension, CppExtension

class Extended(setuptools.Distribution):
    def finalize_options(self):  # As other plugins of setuptools do.
        super().finalize_options()
        self.cmdclass["build_ext"] = type("Theirs", (self.get_command_class("build_ext"),), {})

module = CppExtension("flat._C", ["module.cpp"])
setuptools.setup(distclass=Extended, ext_modules=[module], cmdclass={"build_ext": BuildExtension})
"""


def test_the_table_works_beside_a_setup_script_and_other_plugins(tmp_path):
    script(flat_project(tmp_path) / "setup.py", SETUP)
    script(tmp_path / "module.cpp", module('"i", 4'))
    hook("build_wheel", tmp_path)
    zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).extractall(tmp_path / "site")
    code = "import torch; from flat import ops, _C; print(ops.Exact().load().value(), _C.value())"
    assert use(tmp_path / "site", code) == "3 4\n"


def test_an_editable_install_compiles_nothing(tmp_path):
    script(flat_project(tmp_path) / "flat/ops/exact.cpp", "not yet C++")
    assert hook("build_editable", tmp_path).rstrip().endswith(".whl")
    assert not list(tmp_path.rglob("opbuild_prebuilt"))


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"table": 'bundle = "flat.ops"'}, "List the modules"),
        ({"table": 'bundle = ["flat.ops"]\narchs = "8.0"'}, "no key 'archs'"),
        ({"table": 'bundle = ["flat"]'}, "holds no op or builder"),
        ({"table": 'bundle = ["flat.opps"]'}, "cannot be imported"),
        ({"table": 'bundle = ["other"]'}, "has no package 'other'"),
        ({"header": "third_party"}, "a b.tbl, which lies outside the package"),
    ],
)
def test_a_project_that_would_ship_no_usable_bundle_does_not_build(tmp_path, how, words):
    with pytest.raises(AssertionError, match=words):
        hook("build_wheel", flat_project(tmp_path, **how))
