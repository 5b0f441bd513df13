"""Whatever a linker read, or would now find first, is noticed. Each linker reports differently."""

import shutil
import subprocess

import pytest

from opbuild.errors import NotPrebuiltError
from opbuild.jit.native import link_state
from tests import tools
from tests.jit.project import script

CALLER = 'extern "C" int g(); extern "C" int f() { return g(); }\n'
ARCHIVE = "rm -f libdep.a; ar rcs libdep.a g.o"
THIN = "rm -f libdep.a; ar rcsT libdep.a g.o"
SHARED = "gcc -shared g.o -Wl,-soname,lib$N.so.$V -o lib$N.so.$V; ln -sf lib$N.so.$V libdep.so"
# name: (what makes version $V of the library in {d}, the flags)
CASES = {
    "in a list": (ARCHIVE, "-L{d} -Wl,--whole-archive,-ldep,--no-whole-archive"),
    "forwarded folder": (ARCHIVE, "-Wl,-L{d} -l dep"),
    "thin": (THIN, "{d}/libdep.a"),
    "script": (f"{ARCHIVE}; echo 'INPUT(-ldep)' > libouter.so", "-L{d} -louter"),
    "nested option files": (
        'cp g.o $V.o; echo "$PWD/$V.o" > inner; echo "@$PWD/inner" > outer',
        "-Wl,@{d}/outer",
    ),
    "new soname": (SHARED, "-L{d} -ldep -Wl,-rpath,{d}"),
    "moved folder": (f"mkdir $V; cp g.o $V; cd $V; {ARCHIVE}", "-L{d}/{v} -ldep"),
    "hidden by an earlier folder": (
        f"mkdir $V; cp g.o $V; cd $V; {ARCHIVE}",
        "-Wl,-L,{d}/2,-L,{d}/1 -ldep",
    ),
    "hidden by a shared library": (
        f"if [ $V = 1 ]; then {ARCHIVE}; else {SHARED}; fi",
        "-Wl,-L{d} -ldep -Wl,-rpath,{d}",
    ),
}
# A linker from before --dependency-file.
OLD = """#!/bin/sh
case "$*" in *--dependency-file*) echo "ld: unrecognized option '--dependency-file'"; exit 1; esac
exec {cxx} "$@"
"""


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    for version in (1, 2):
        (folder / f"{version}.c").write_text(f"int g(void) {{ return {version}; }}")
    subprocess.run(["gcc", "-fPIC", "-c", "1.c", "2.c"], cwd=folder, check=True)
    return folder


@pytest.fixture
def library(project, versions, monkeypatch):
    """Makes a version of the library, and gives the builder of an op that calls it."""
    project.source.write_text(CALLER)

    def make(version, command, flags, folder=project.folder / "lib"):
        folder.mkdir(exist_ok=True)
        shutil.copyfile(versions / f"{version}.o", folder / "g.o")
        # The loader knows a library by its name, so each test's has its own.
        variables = f"V={version} N={project.folder.name}"
        subprocess.run(f"{variables}; {command}", shell=True, cwd=folder, check=True)
        words = [word.format(d=folder, v=version) for word in flags.split()]
        return project.builder(monkeypatch, extra_ldflags=words)

    return make


@pytest.mark.parametrize("linker", ["bfd", "gold", "lld", "old"])
@pytest.mark.parametrize("case", CASES)
def test_a_changed_library_is_linked_again(project, library, monkeypatch, case, linker):
    command, flags = CASES[case]
    if linker != "old":
        tools.program(f"ld.{linker}", "lld" if linker == "lld" else "binutils")
        flags += f" -fuse-ld={linker}"
    for version in (1, 2):
        builder = library(version, command, flags)
        if linker == "old":
            monkeypatch.setenv(
                "CXX", str(script(project.tools / "old", OLD.format(cxx=project.cxx)))
            )
        assert builder.load().f() == version
    assert builder.load().f() == 2
    assert (project.compiles, len(project.entries)) == (1, 2)


@pytest.mark.parametrize("linker", ["bfd", "lld"])
def test_a_folder_with_odd_characters_is_watched(project, library, linker):
    tools.program(f"ld.{linker}", linker)
    for version in (1, 2):
        flags = f"-Wl,-L{{d}} -ldep -fuse-ld={linker}"
        assert library(version, THIN, flags, project.folder / "a b#$é").load().f() == version


def test_an_archive_that_changes_during_the_link_is_not_filed_under_the_new_one(
    project, library, versions, monkeypatch
):
    builder = library(1, ARCHIVE, "-L{d} -ldep")
    swap = f"cd {project.folder}/lib; [ -e done ] || (touch done; cp {versions}/2.o g.o; {ARCHIVE})"
    text = f'#!/bin/sh\n{project.cxx} "$@" || exit\ncase "$*" in *link.d*) {swap}; esac\n'
    monkeypatch.setenv("CXX", str(script(project.tools / "swapping", text)))
    assert builder.load().f() == 2


def test_a_moved_tree_needs_no_link(project, library, monkeypatch):
    first = library(1, THIN, "-L{d} -ldep").build()
    moved = (project.folder / "lib").rename(project.folder / "moved")
    assert project.builder(monkeypatch, extra_ldflags=[f"-L{moved}", "-ldep"]).build() == first


@pytest.mark.parametrize("flags", ["-L{d} -ldep", "{d}/libdep.a", "-Wl,-L{d} -ldep"])
def test_a_bundle_needs_no_archive_and_does_not_outlive_its_change(
    project, library, monkeypatch, flags
):
    library(1, ARCHIVE, flags).build()
    bundle = project.cache.rename(project.folder / "bundle")
    builder = library(2, ARCHIVE, flags)
    monkeypatch.setenv("OPBUILD_PREBUILT", str(bundle))
    monkeypatch.setenv("OPBUILD_NO_JIT", "1")
    with pytest.raises(NotPrebuiltError, match=r"linked files: libdep\.a"):
        builder.build()
    shutil.rmtree(project.folder / "lib")
    assert builder.load().f() == 1


def test_a_bundle_that_needs_an_absent_soname_gives_way_to_a_build(project, library, monkeypatch):
    flags = CASES["new soname"][1]
    library(1, SHARED, flags).build()
    bundle = project.cache.rename(project.folder / "bundle")
    builder = library(2, f"rm lib*; {SHARED}", flags)
    monkeypatch.setenv("OPBUILD_PREBUILT", str(bundle))
    assert builder.build().is_relative_to(bundle)
    assert builder.load().f() == 2


def test_a_file_that_the_linker_writes_is_no_input(project, library):
    builder = library(1, ARCHIVE, "-L{d} -ldep -Wl,-Map={d}/map")
    first = builder.build()
    (project.folder / "lib/map").write_text("Read, and thrown away.")
    assert builder.build() == first
    assert library(2, ARCHIVE, "-L{d} -ldep -Wl,-Map={d}/map").load().f() == 2


def test_an_archive_that_changes_just_after_the_build_is_no_error(library, monkeypatch):
    builder, look = library(1, ARCHIVE, "-L{d} -ldep"), link_state.change

    def look_then_change(*arguments):
        monkeypatch.setattr(link_state, "change", look)
        found = look(*arguments)
        library(2, ARCHIVE, "-L{d} -ldep")
        return found

    monkeypatch.setattr(link_state, "change", look_then_change)
    assert (builder.load().f(), builder.load().f()) == (1, 2)
