"""Each source's object is cached, so a build compiles only what it must."""

import json
import subprocess
import sys

import pytest

from opbuild.errors import CacheError, CompileError
from opbuild.jit.cache import pruning
from opbuild.jit.shipping import bundle
from tests import tools
from tests.jit.project import Project, script


def function(name, value, prelude=""):
    return f'{prelude}\nextern "C" int {name}() {{ return {value}; }}\n'


def sources(project, count):
    suffix = project.source.suffix
    paths = [project.source.with_name(f"{i}{suffix}") for i in range(count)]
    return [script(path, function(f"f{i}", i)) for i, path in enumerate(paths)]


def objects(project):
    return [entry for entry in pruning.list_entries(project.cache, objects=True) if entry.source]


def test_editing_one_of_ten_sources_runs_one_compile_and_one_link(project, monkeypatch):
    files = sources(project, 10)
    files[7].write_text(function("f7", "VALUE", '#include "value.h"'))
    builder = project.builder(monkeypatch, sources=files)
    assert (builder.load().f3(), project.compiles, project.links) == (3, 10, 1)
    files[3].write_text(function("f3", 33))
    assert (builder.load().f3(), project.compiles, project.links) == (33, 11, 2)
    project.set_value(77)
    assert (builder.load().f7(), project.compiles, project.links) == (77, 12, 3)
    assert builder.load().f3() == 33


def test_variants_that_build_at_once_share_what_they_have_in_common(either_project, monkeypatch):
    project = either_project
    files = sources(project, 2)
    files[0].write_text(function("f0", "TILE_ROWS"))
    variants = [{"TILE_ROWS": 1}, {"TILE_ROWS": 2}]
    builder = project.builder(monkeypatch, sources=files, variants=variants)
    outcomes = bundle.build_units(bundle.units_of([builder]))
    for outcome in outcomes:
        if outcome.error:
            raise outcome.error
    assert [builder.kernels(**variant).f0() for variant in variants] == [1, 2]
    assert project.compiles == 3


@pytest.mark.parametrize("compiler", ["c++", "clang++"])
@pytest.mark.parametrize("way", ["pasted", "system header", "flag"])
def test_a_macro_that_a_source_does_not_spell_still_reaches_it(project, monkeypatch, way, compiler):
    tools.program(compiler, "clang")
    name, prelude, value, flags = {
        "pasted": ("WIDTH", "#define JOIN(a, b) a##b", "JOIN(WID, TH)", []),
        "system header": ("_FILE_OFFSET_BITS", "#include <features.h>", "BITS", []),
        "flag": ("WIDTH", "", "ALIAS", ["-DALIAS=WIDTH"]),
    }[way]
    if way == "system header":
        prelude += "\n#ifdef __USE_FILE_OFFSET64\n#define BITS 64\n#else\n#define BITS 32\n#endif"
    files = sources(project, 2)
    files[0].write_text(function("f0", value, prelude))
    builder = project.builder(monkeypatch, sources=files, cxx_args=flags)
    monkeypatch.setenv("CXX", compiler)
    assert [builder.kernels(**{name: bits}).f0() for bits in (32, 64)] == [32, 64]


def test_a_macro_reaches_the_header_that_nvcc_includes_by_itself(cuda_project, monkeypatch):
    files = sources(cuda_project, 2)[:1]
    files.append(script(files[0].with_name("other.cpp"), ""))
    text = "#define TEXT(x) #x\n#define NAME(x) TEXT(x)"
    files[0].write_text(function("f0", "sizeof(NAME(cudaMemcpy))", text))
    kernels = cuda_project.builder(monkeypatch, sources=files).kernels
    assert kernels(CUDA_API_PER_THREAD_DEFAULT_STREAM=1).f0() == len("cudaMemcpy_ptds") + 1


def test_a_killed_build_keeps_what_it_finished(project):
    files = [*sources(project, 2), project.source]
    project.hook(
        "after", "echo 'echo \"touch $here/held; sleep 600\" > $here/before' > $here/after"
    )
    process = project.start({"MAX_JOBS": 1}, sources=files)
    project.wait_for_stall()
    process.kill()
    process.communicate()
    for hook in ("before", "after"):
        (project.tools / hook).unlink()
    assert project.compiles == 3
    assert (project.load(sources=files), project.compiles) == (1, 4)


def test_a_failed_build_keeps_what_compiled(project, monkeypatch):
    files = sources(project, 2)
    files[1].write_text("nonsense")
    builder = project.builder(monkeypatch, sources=files)
    monkeypatch.setenv("MAX_JOBS", "1")
    with pytest.raises(CompileError, match="Full log"):
        builder.load()
    files[1].write_text(function("f1", 5))
    assert (builder.load().f1(), project.compiles) == (5, 3)


def test_objects_never_mix_two_versions_of_a_system_header(project, monkeypatch, tmp_path):
    files = sources(project, 2)
    wrapper = f'#!/bin/sh\nexec {project.cxx} -idirafter {tmp_path}/usr "$@"\n'
    builder = project.builder(monkeypatch, sources=files)
    monkeypatch.setenv("CXX", str(script(tmp_path / "cxx", wrapper)))
    files[0].write_text(function("f0", "SIZE", "#include <size.h>"))
    for size in (1, 20):
        script(tmp_path / "usr/size.h", f"#define SIZE {size}\n")
        files[1].write_text(function("f1", size))
        assert builder.load().f0() == size


def test_a_damaged_object_is_compiled_again_and_an_open_one_is_refused(project, monkeypatch):
    files = sources(project, 1)
    project.builder(monkeypatch, sources=files).build()
    (entry,) = objects(project)
    (entry.path / "object.o").write_text("damaged")
    assert [entry.state for entry in objects(project)] == ["damaged"]
    assert project.builder(monkeypatch, sources=files, extra_ldflags=["-lm"]).load().f0() == 0
    assert project.compiles == 2
    (entry.path / "object.o").chmod(0o666)
    with pytest.raises(CacheError, match="can be written by every user"):
        project.builder(monkeypatch, sources=files, extra_ldflags=["-ldl"]).load()


@pytest.mark.parametrize("cache", ["usable", "unusable"])
def test_objects_and_logs_stay_out_of_a_bundle(project, monkeypatch, tmp_path, cache):
    project.source.write_text("#warning so that there is a log\n")
    if cache == "unusable":
        project.cache.write_text("a file")
    (outcome,) = bundle.build_units(
        bundle.units_of([project.builder(monkeypatch)]), tmp_path / "out"
    )
    files = {path.relative_to(tmp_path / "out") for path in tmp_path.glob("out/**/*.*")}
    assert {file.parts[0] for file in files} == {"entries", "index", "locks"}
    assert len(list(outcome.artifact.parent.iterdir())) == 2
    assert len(objects(project)) == (cache == "usable")


def test_objects_are_listed_and_cleared(project, monkeypatch):
    project.builder(monkeypatch, sources=sources(project, 2)).build()
    command = [sys.executable, "-m", "opbuild", "cache", "ls", "--json"]
    listed = json.loads(subprocess.check_output(command))
    assert sorted(item["source"] for item in listed["objects"]) == ["0.cpp", "1.cpp"]
    assert listed["bytes"] == sum(item["size"] for item in listed["objects"] + listed["entries"])
    assert len(pruning.clear()) == 3
    assert not list(project.cache.glob("objects/*/*"))


@pytest.mark.skipif((3, 12) < sys.version_info < (3, 12, 4), reason="it can start no process then")
def test_a_thread_can_build_after_the_main_one_has_ended(project):
    late = """
import threading
def load():
    threading.main_thread().join()
    members = {"sources": lambda self: described["sources"]}
    print(type("Late", (opbuild.OpBuilder,), members)("late").load().answer())
threading.Thread(target=load).start()
sys.exit()
"""
    assert project.load(sources=[project.source, *sources(project, 1)], before=late) == 1


def test_separately_compiled_device_code_links_across_builds(tmp_path, monkeypatch, nvcc):
    project = Project(tmp_path, ".cu", "needs a stand-in name")
    files = sources(project, 2)
    kernel = "namespace { __global__ void kernel() { shared(); } }"
    files[0].write_text(function("f0", 0, f"__device__ void shared() {{}}\n{kernel}"))
    builder = project.builder(monkeypatch, sources=files, nvcc_args=["-rdc=true"])
    for value in (1, 2):
        files[1].write_text(function("f1", value, f"__device__ void shared();\n{kernel}"))
        assert builder.load().f1() == value
    assert len(objects(project)) == 3
