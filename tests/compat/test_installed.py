"""A module built at install time is used when it is right, and only then."""

import importlib
import json
import sys

import pytest

from opbuild import compat, cpp_extension
from tests.cpp_extension.sources import module
from tests.cpp_extension.test_setuptools import build
from tests.jit.project import script
from tests.package.test_install import run

pytestmark = pytest.mark.filterwarnings("ignore:setup.py install is deprecated")


class Plain(compat.OpBuilder):
    NAME = "installed_op"
    files, headers, flags, link = ("k.cpp",), ("a",), ("-DMORE=0",), ()

    def sources(self):
        return self.files

    def include_paths(self):
        return self.headers

    def cxx_args(self):
        return self.flags

    def extra_ldflags(self):
        return self.link


class WithItsOwnExtension(Plain):
    def builder(self):
        options = {"include_dirs": list(self.headers), "extra_compile_args": list(self.flags)}
        return cpp_extension.CppExtension(self.absolute_name(), list(self.files), **options)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script(tmp_path / "k.cpp", module('"i", VALUE + MORE', "#include <value.h>"))
    script(tmp_path / "empty.cpp", "")
    script(tmp_path / "a/value.h", "#define VALUE 1\n")
    script(tmp_path / "b/value.h", "#define VALUE 2\n")
    yield tmp_path
    sys.modules.pop(Plain.NAME, None)


@pytest.mark.parametrize("kind", [Plain, WithItsOwnExtension])
def test_it_is_used_until_its_description_changes(folder, monkeypatch, kind, caplog):
    with monkeypatch.context() as installing:
        installing.setenv("CPPFLAGS", "-DONLY_WHILE_INSTALLING")
        build(kind().builder())
    monkeypatch.syspath_prepend(folder / "out")
    monkeypatch.setattr(kind, "jit_load", lambda self, verbose: "compiled")
    assert kind().load() is importlib.import_module(kind.NAME)
    for member, value, reason in (
        ("flags", ["-DMORE=1"], "C++ flags have changed"),
        ("link", ["-lm"], "linker flags have changed"),
        ("headers", ["b"], "b/value.h has changed"),
        ("files", ["k.cpp", "empty.cpp"], "list of sources has changed"),
    ):
        changed = kind()
        setattr(changed, member, value)
        assert changed.load() == "compiled"
        assert reason in caplog.text
    script(folder / "k.cpp", "// edited")
    assert kind().load() == "compiled"
    # A package need not ship its sources, and its flags count even then.
    for file in ("k.cpp", "a/value.h"):
        (folder / file).unlink()
    assert kind().load().value() == 1
    monkeypatch.setattr(Plain, "flags", ["-DMORE=1"])
    assert kind().load() == "compiled"


def archive(folder, value):
    script(folder / "libs/x.cpp", f'extern "C" int elsewhere() {{ return {value}; }}')
    run("sh", "-c", "c++ -fPIC -c x.cpp && ar r libx.a x.o", cwd=folder / "libs")
    script(folder / "k.cpp", module('"i", elsewhere()', 'extern "C" int elsewhere();'))


def test_it_is_not_used_after_an_archive_that_it_holds_has_changed(folder, monkeypatch):
    archive(folder, 8)
    builder = Plain()
    builder.link = [f"-L{folder}/libs", "-lx"]
    build(builder.builder())
    monkeypatch.syspath_prepend(folder / "out")
    assert builder.load() is importlib.import_module(Plain.NAME)
    archive(folder, 7)
    assert builder.load().value() == 7


def test_the_first_releases_record_is_understood(folder, monkeypatch):
    build(Plain().builder())
    (record,) = folder.glob("out/*.json")
    # That release added no flags, and copied the cache's manifest as it was.
    manifest = json.loads(record.read_text())
    asked = manifest.pop("builder")
    manifest["recipe"] |= {part: asked[part] for part in asked if part.endswith("flags")}
    record.write_text(json.dumps(manifest))
    monkeypatch.syspath_prepend(folder / "out")
    assert Plain().load() is importlib.import_module(Plain.NAME)
    monkeypatch.setattr(Plain, "flags", ["-DMORE=1"])
    assert Plain().load().value() == 2


def test_a_cuda_module_is_installed_for_gpus_in_common_use(nvcc, monkeypatch):
    class Kernels(compat.CUDAOpBuilder):
        NAME, MIN_COMPUTE_CAPABILITY = "kernels", 8

        def sources(self):
            return ["k.cu"]

    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    flags = Kernels().builder().extra_compile_args["nvcc"]
    assert "-gencode=arch=compute_80,code=sm_80" in flags
    assert not any("75" in flag for flag in flags)
    assert sum("code=compute" in flag for flag in flags) == 1


@pytest.mark.parametrize("where", ["LDFLAGS", "LIBRARY_PATH", "the builder"])
def test_a_probe_sees_the_libraries_that_the_build_sees(folder, monkeypatch, where):
    archive(folder, 9)
    builder = Plain()
    builder.link = ["-lx"]
    assert not builder.has_function("elsewhere", ["x"])
    if where == "the builder":
        builder.link = [f"-L{folder}/libs -lx"]
    else:
        monkeypatch.setenv(where, "-Llibs" if where == "LDFLAGS" else "libs")
    assert builder.has_function("elsewhere", ["x"])
    assert builder.load().value() == 9
