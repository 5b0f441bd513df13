"""The project as users get it, and libraries that ship their ops in a wheel."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from setuptools import Distribution

import opbuild
from opbuild.jit.shipping.setuptools_build import BuildExtension
from tests import ROOT
from tests.jit.project import SOURCE, script

SHIPPED = ("opbuild", "ops", "builders", "accelerators", "pyproject.toml", "setup.py", "README.md")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "-q")
MAIN_JOB = """
import sys, torch, opbuild
from opbuild import get_accelerator
assert opbuild.__file__.startswith(sys.prefix), opbuild.__file__
op = get_accelerator().create_op_builder("AttentionBuilder").load()
q, k, v = torch.randn(3, 2, 4, 33, 16, device=get_accelerator().device_name())
expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
torch.testing.assert_close(op.attention(q, k, v), expected)
"""


def run(*command, cwd, **env):
    merged = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | env
    done = subprocess.run(command, cwd=cwd, env=merged, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    folder.mkdir()
    run("cp", "-a", *SHIPPED, folder, cwd=ROOT)
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)
    return folder


def install_and_run(requirement, folder):
    """Install into a new environment that borrows our dependencies, but not our opbuild."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/python*/site-packages"))
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, requirement, cwd=folder)
    added = {path.name.partition("-")[0] for path in site.iterdir()} - {"bin"}
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(folder / "bin/python", "-c", MAIN_JOB, cwd=folder)
    return added


def test_the_main_job_runs_from_a_wheel_built_from_the_sdist(checkout, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)
    (wheel,) = checkout.glob("dist/*.whl")
    ours = {
        str(Path(folder, name).relative_to(checkout))
        for folder, _, names in os.walk(checkout / "opbuild", followlinks=True)
        for name in names
    }
    assert ours <= set(zipfile.ZipFile(wheel).namelist())
    assert install_and_run(wheel, tmp_path / "env") == {"opbuild"}


def test_the_main_job_runs_from_a_git_url(checkout, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "test")):
        run("git", *command, cwd=checkout)
    assert install_and_run(f"git+file://{checkout}", tmp_path / "env") == {"opbuild"}


def test_a_checkout_without_symlinks_does_not_build(checkout):
    (checkout / "opbuild/ops").unlink()
    (checkout / "opbuild/ops").write_text("../ops")
    with pytest.raises(AssertionError, match=r"core\.symlinks=true"):
        run(sys.executable, "-m", "build", "--no-isolation", "--wheel", cwd=checkout)


def test_importing_loads_no_framework_and_writes_nothing(tmp_path):
    code = """
import sys
def audit(event, arguments):
    assert event != "os.mkdir" and (event != "open" or not arguments[2] & 3), arguments
sys.addaudithook(audit)
import opbuild
opbuild.OpBuilder, opbuild.OpBuildError
print(sorted({"torch", "triton", "pynvml", "transformers"} & set(sys.modules)))
"""
    assert run(sys.executable, "-B", "-c", code, cwd=ROOT) == "[]\n"


@pytest.mark.parametrize("package", ["opbuild", "opbuild.compat", "opbuild.models"])
def test_every_public_name_resolves(package):
    module = __import__(package, fromlist=["*"])
    assert all(getattr(module, name) is not None for name in module.__all__)
    assert set(module.__all__) <= set(dir(module))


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
