"""What a release stored must open in every later one. Never regenerate `format1/`.

Its entry is a real build's, except that a line of text stands in for the library.
"""

import os
import shutil
from pathlib import Path

import pytest

import opbuild
from opbuild.jit.cache import key, pruning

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
