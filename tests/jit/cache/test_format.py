"""What a release stored must open in every later one. Never regenerate `format1/`.

Its entry is a real build's, except that a line of text stands in for the library.
"""

import os
import shutil
from pathlib import Path

import pytest

import opbuild
from opbuild.jit.cache import key, pruning
from tests.jit.project import script

STORED = Path(__file__).parents[1] / "format1"


class StoredBuilder(opbuild.CUDAOpBuilder):
    NAME = "stored"

    def sources(self):
        return [STORED / "source/answer.cpp"]

    def include_paths(self):
        return [STORED / "source"]

    def cxx_args(self):
        return ["-g0"]

    def cuda_archs(self):
        return ["8.0"]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it was built for x86-64")
def test_a_format_1_bundle_still_matches(tmp_path, monkeypatch):
    bundle = shutil.copytree(STORED / "bundle", tmp_path / "bundle")
    monkeypatch.setenv("OPBUILD_PREBUILT", str(bundle))
    monkeypatch.setenv("OPBUILD_NO_JIT", "1")
    assert StoredBuilder().build(MORE=2).read_text() == "a library\n"
    (entry,) = pruning.list_entries(bundle)
    assert (entry.name, entry.variant, entry.state) == ("stored", {"MORE": "2"}, "ok")


def test_a_new_binding_rebuilds_the_cache_and_keeps_bundles(project, tmp_path):
    newer = shutil.copytree(key.BINDING_DIR, tmp_path / "include")
    with open(newer / "opbuild/tensor.h", "a") as header:
        header.write("// A later release.\n")
    upgrade = f"from opbuild.jit.cache import key; key.BINDING_DIR = {str(newer)!r}"
    assert project.load() == 1
    bundled = {"OPBUILD_PREBUILT": shutil.copytree(project.cache, tmp_path / "bundle")}
    assert (project.load(bundled, before=upgrade), project.compiles) == (1, 1)
    assert (project.load(before=upgrade), project.compiles) == (1, 2)


@pytest.mark.parametrize("folder", ["sm90", "device"])
def test_a_bundle_does_not_outlive_our_kernel_headers(project, tmp_path, folder):
    def release(name, value):
        include = shutil.copytree(key.BINDING_DIR, tmp_path / name)
        script(include / f"opbuild/{folder}/value.cuh", f"#define VALUE {value}\n")
        return f"from opbuild.jit.cache import key; key.BINDING_DIR = {str(include)!r}"

    project.header.write_text(f"#include <opbuild/{folder}/value.cuh>\n")
    assert project.load(before=release("first", 1)) == 1
    sealed = {"OPBUILD_PREBUILT": project.cache.rename(tmp_path / "bundle"), "OPBUILD_NO_JIT": 1}
    assert project.load(sealed, before=release("moved", 1)) == 1
    assert f"{folder}/value.cuh" in project.error(sealed, before=release("changed", 2))


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it was built for x86-64")
def test_a_released_bundle_with_archives_in_its_flags_still_matches(project, monkeypatch):
    copy = shutil.copytree(STORED / "linked", project.folder / "linked")
    flags = [f"-L{copy}/source", "-lfound", f"{copy}/source/named.a"]
    builder = project.builder(monkeypatch, sources=[copy / "source/f.cpp"], extra_ldflags=flags)
    builder.name = "linked"
    monkeypatch.setenv("OPBUILD_PREBUILT", str(copy / "bundle"))
    assert builder.build().read_text() == "a library\n"
    (copy / "source/libfound.a").write_text("/* Another. */")
    assert builder.build().is_relative_to(project.cache)
