"""`opbuild new op`."""

import os
import shutil
import subprocess
import sys

import pytest


def run_its_tests(folder, device):
    command = [sys.executable, "-m", "pytest", "-q", "-k", device, folder]
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_new_op_passes_its_own_tests(cli, tmp_path, device):
    run = cli("new", "op", "fused-scale", "--dir", "my ops")
    assert run.code == 0 and "python -m pytest './my ops/fused_scale'" in run.out
    assert "5 passed" in run_its_tests(tmp_path / "my ops" / "fused_scale", device)


def test_its_wheel_is_listed_and_runs_without_a_compiler(cli, tmp_path):
    cli("new", "op", "gated")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check"]
    subprocess.run([*build, "gated"], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("gated/dist/*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    program = (
        "import opbuild, torch, gated; gated.gated.check(torch.randn(3), torch.randn(3));"
        "print(*[e.distribution for e in opbuild.get_accelerator('cpu').op_builders()])"
    )
    bare = {**os.environ, "OPBUILD_CACHE_DIR": str(tmp_path / "empty"), "OPBUILD_NO_JIT": "1"}
    said = subprocess.check_output([sys.executable, "-c", program], cwd="site", env=bare, text=True)
    assert "gated" in said.split()


@pytest.mark.usefixtures("nvcc")
def test_its_cuda_kernel_compiles(cli):
    cli("new", "op", "scaled")
    run = cli("build", "scaled/src/scaled/__init__.py", "--arch", "8.0;9.0", "--json")
    assert [(b["state"], b["targets"]) for b in run.json["builds"]] == [("built", ["8.0", "9.0"])]


@pytest.mark.parametrize(
    "name", ["", "../up", "2x", "Big", "é", "a b", "$(x)", "class", "math", "torch", "aten"]
)
def test_a_name_that_could_not_be_imported_is_refused(cli, tmp_path, name):
    run = cli("new", "op", name)
    assert run.code == 2 and repr(name) in run.err
    assert not list(tmp_path.iterdir())


def test_existing_work_is_never_overwritten(cli, tmp_path):
    cli("new", "op", "mine")
    (tmp_path / "mine/src/mine/cpu.cpp").write_text("edited")
    run = cli("new", "op", "mine")
    assert run.code == 2 and "already exists" in run.err
    assert (tmp_path / "mine/src/mine/cpu.cpp").read_text() == "edited"
