"""Libraries that ship their ops with a setup.py."""

import shutil
import sys

import pytest
from setuptools import Distribution

import opbuild
from opbuild.jit.shipping.setuptools_build import BuildExtension
from tests.jit.project import SOURCE, script
from tests.package.test_install import OFFLINE, run

LIBRARY_BUILDERS = """
import opbuild

class AnswerBuilder(opbuild.OpBuilder):
    NAME = "answer"
    def sources(self): return ["answer.cpp"]

class OldBuilder(opbuild.compat.OpBuilder):
    def absolute_name(self): return "library.old_op"
    def sources(self): return ["answer.cpp"]
"""
LIBRARY_SETUP = """
import sys
sys.path.insert(0, "")
from setuptools import setup
from torch.utils.cpp_extension import CppExtension
from opbuild import get_accelerator
from library.builders import AnswerBuilder, OldBuilder

setup(
    name="library",
    version="1",
    packages=["library"],
    package_data={"library": ["*.cpp", "*.h"]},
    ext_modules=[
        AnswerBuilder().extension("library"),
        OldBuilder("old").builder(),
        CppExtension("library._C", ["library/answer.cpp"], define_macros=[("VALUE", "7")]),
    ],
    cmdclass={"build_ext": get_accelerator().build_extension().with_options(use_ninja=True)},
)
"""
LIBRARY_USE = """
import torch, library._C
from library.builders import AnswerBuilder, OldBuilder
print(AnswerBuilder().load().answer(), OldBuilder("old").load().answer(), library._C.answer())
"""


@pytest.mark.parametrize("how", ["wheel", "in place"])
def test_a_library_ships_its_ops_and_runs_without_a_compiler(tmp_path, how):
    source, site = tmp_path / "source", tmp_path / "site"
    files = {"__init__.py": "", "builders.py": LIBRARY_BUILDERS, "answer.cpp": SOURCE}
    files["value.h"] = "#ifndef VALUE\n#define VALUE 42\n#endif\n"
    for name, text in files.items():
        script(source / "library" / name, text)
    script(source / "setup.py", LIBRARY_SETUP)
    if how == "wheel":
        run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, ".", cwd=source)
        shutil.rmtree(source)
    else:
        run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source)
        site = source
    sealed = {"OPBUILD_NO_JIT": "1", "OPBUILD_CACHE_DIR": str(tmp_path / "empty"), "PATH": ""}
    assert run(sys.executable, "-c", LIBRARY_USE, cwd=site, **sealed) == "42 42 7\n"
    if how == "in place":
        # Only the plain extension has no builder to notice an edit.
        (source / "library/value.h").write_text("#define VALUE 43\n")
        assert run(sys.executable, "-c", LIBRARY_USE, cwd=site) == "43 43 7\n"


@pytest.mark.filterwarnings("ignore:setup.py install is deprecated")
def test_a_strict_editable_install_is_given_only_files_to_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script(tmp_path / "library/opbuild_prebuilt/entries/file", "")
    old = opbuild.compat.OpBuilder("library.old")
    extensions = [opbuild.OpBuilder("new").extension("library"), old.builder()]
    described = {"packages": ["library"], "ext_modules": extensions, "script_name": "setup.py"}
    command = BuildExtension.with_options(no_python_abi_suffix=True)(Distribution(described))
    command.inplace = True
    command.ensure_finalized()
    script(tmp_path / "library/old.json", "{}")
    assert sorted(command.get_output_mapping().values()) == ["library/old.json", "library/old.so"]
