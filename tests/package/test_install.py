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

from tests import ROOT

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
