"""TritonOpBuilder with the real compiler, and no GPU."""

import json
import os
import subprocess
import sys

import pytest

from opbuild import TritonKernel, TritonOpBuilder
from opbuild.cuda import driver
from opbuild.errors import BuildError, CompileError, InputError, NotPrebuiltError
from opbuild.jit import targets
from tests import ROOT
from tests.jit.triton import example
from tests.jit.triton.example import ScaleBuilder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBUILD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0+PTX;9.0")
    monkeypatch.setattr(targets, "visible_gpus", list)
    for name in ("TRITON_CACHE_DIR", "TRITON_HOME"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return example.write(tmp_path / "my é $op")


def edit_keeping_size_and_mtime(path, old, new):
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def module_builder(*files):
    return type("Plain", (TritonOpBuilder,), {"NAME": "plain", "sources": lambda self: files})()


def test_load_gives_the_module_with_tritons_cache_under_ours(folder, cache):
    import triton

    builder = module_builder(folder / "kernels.py")
    assert isinstance(builder.load().scale, triton.JITFunction)
    assert triton.knobs.cache.dir == str(cache / "triton")
    assert builder.variants() == []
    assert builder.build() == folder / "kernels.py"


def test_a_cache_that_the_user_chose_for_triton_stays(folder, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    module_builder(folder / "kernels.py").load()
    assert os.environ["TRITON_CACHE_DIR"] == str(folder)


def test_load_gives_a_new_module_only_after_an_edit(folder):
    builder = module_builder(folder / "kernels.py", folder / "helpers.py")
    first = builder.load()
    assert builder.load() is first
    edit_keeping_size_and_mtime(folder / "helpers.py", "x + 1", "x + 2")
    assert "x + 2" in builder.load().shift.src


@pytest.mark.parametrize("name", ["absent.py", "kernels.cu"])
def test_a_source_that_is_not_a_python_file_is_refused_by_name(folder, name):
    (folder / "kernels.cu").touch()
    with pytest.raises(BuildError, match=name):
        module_builder(folder / name).load()


def test_a_bundle_runs_elsewhere_without_importing_triton(folder, cache, tmp_path):
    builder = ScaleBuilder(folder)
    assert [variant["arch"] for variant in builder.variants()] == ["8.0", "9.0a"]
    cubins = {builder.build(**variant).read_bytes() for variant in builder.variants()}
    assert [cubin[:4] for cubin in cubins] == [b"\x7fELF"] * 2
    script = (
        "import sys; from tests.jit.triton.example import ScaleBuilder\n"
        "builder = ScaleBuilder(sys.argv[1])\n"
        "print(*(builder.kernels(arch=arch, dtype='fp32').name for arch in ('8.6', '9.0')))\n"
        "print('triton' in sys.modules)"
    )
    environment = os.environ | {
        "OPBUILD_PREBUILT": str(cache),
        "OPBUILD_NO_JIT": "1",
        "OPBUILD_CACHE_DIR": str(tmp_path / "empty"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-c", script, folder.rename(tmp_path / "moved")]
    output = subprocess.check_output(command, env=environment, cwd=ROOT)
    assert output.split() == [b"scale", b"scale", b"False"]


def test_an_edit_to_an_imported_helper_is_noticed(folder, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # It must not reach the compiler.
    before = ScaleBuilder(folder).build(arch="8.0", dtype="fp32").read_bytes()
    edit_keeping_size_and_mtime(folder / "helpers.py", "x + 1", "x + 2")
    with monkeypatch.context() as patch:
        patch.setenv("OPBUILD_NO_JIT", "1")
        with pytest.raises(NotPrebuiltError, match=r"helpers\.py"):
            ScaleBuilder(folder).build(arch="8.0", dtype="fp32")
    assert ScaleBuilder(folder).build(arch="8.0", dtype="fp32").read_bytes() != before


def test_a_compile_error_leads_with_file_line_and_cause(folder):
    edit_keeping_size_and_mtime(folder / "helpers.py", "x + 1", "y + 1")
    with pytest.raises(CompileError, match=r"(?s)^[^\n]*helpers\.py:8: [^\n]*y is not.*Full log"):
        ScaleBuilder(folder).build(arch="8.0", dtype="fp32")


def test_a_declaration_that_misses_a_parameter_is_refused(folder):
    builder = ScaleBuilder(folder)
    builder.declare = lambda: TritonKernel("scale", {"x": "*fp32"})
    with pytest.raises(CompileError, match="each must be declared once"):
        builder.build(arch="8.0")


def test_with_several_targets_a_variant_must_name_one(folder, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    with pytest.raises(InputError, match="several targets"):
        ScaleBuilder(folder).build(dtype="fp32")


def test_a_cuda_12_driver_gets_a_cubin_that_it_loads(folder, monkeypatch):
    monkeypatch.setattr(driver, "version", lambda: (12, 8))
    builder = ScaleBuilder(folder)
    hopper = next(variant for variant in builder.variants() if variant["arch"] == "9.0a")
    launch = json.loads(builder.build(**hopper).with_name("launch.json").read_text())
    assert launch["cuda"] == 12
