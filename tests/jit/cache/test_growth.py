"""A warm load costs no more than in proportion to the op, counted in calls to the file system."""

import os
import random
from pathlib import Path

import pytest

import opbuild
from opbuild.jit.search_path import SearchPath
from tests.jit.project import script


class Reporting(opbuild.Compiler):
    """Compiles nothing, and says that it read some headers."""

    def __init__(self, headers):
        self.headers = headers

    def compile(self, spec, folder):
        return opbuild.Compiled(script(folder / "result", ""), headers=self.headers)


def calls_of_a_warm_load(builder, monkeypatch):
    builder.load()
    calls = []
    with monkeypatch.context() as patch:
        patch.setenv("OPBUILD_NO_JIT", "1")
        for name in ("stat", "lstat", "open", "listdir", "scandir"):
            real = getattr(os, name)
            patch.setattr(os, name, lambda *a, real=real, **k: calls.append(a) or real(*a, **k))
        builder.load()
    return calls


@pytest.mark.parametrize("prefix", ["", "lib/detail/", "../common/"])
def test_ten_times_the_folders_sources_and_headers(project, monkeypatch, prefix):
    def calls(count):
        top = project.folder / str(count)
        folders = [top / f"folder{i}" for i in range(count)]
        sources, headers = [], []
        for i, folder in enumerate(folders):
            names = [f"{prefix}{i}_{j}.h" for j in range(5)]
            sources.append(script(folder / "a.cpp", "".join(f'#include "{n}"\n' for n in names)))
            headers += [script(folder / name, "") for name in names]
        members = {"sources": sources, "include_paths": folders, "compiler": Reporting(headers)}
        return len(calls_of_a_warm_load(project.builder(monkeypatch, **members), monkeypatch))

    assert calls(60) <= 10 * calls(6)


def test_past_edits_add_no_reading_even_after_going_back(project, monkeypatch):
    def reads(version):
        header = script(project.source.with_name(f"{version}.h"), "")
        project.header.write_text(f'#include "{header.name}"\n')
        builder = project.builder(monkeypatch, compiler=Reporting([project.header, header]))
        paths = [str(call[0]) for call in calls_of_a_warm_load(builder, monkeypatch) if call[1:]]
        return sum(path.endswith(".json") for path in paths)

    first = reads(0)
    for version in range(1, 30):
        reads(version)
    for record in project.cache.glob("index/*/*"):  # As if each edit had taken a while.
        os.utime(record, (record.stat().st_mtime - 60,) * 2)
    assert reads(0) == first == 2


@pytest.mark.parametrize("seed", range(5))
def test_a_search_path_finds_what_trying_every_folder_finds(tmp_path, seed):
    choose = random.Random(seed).choices
    for _ in range(40):
        script(Path(tmp_path, *choose("abc", k=choose([1, 2, 3])[0]), choose("xy")[0]), "")
    (tmp_path / "a/link").symlink_to(tmp_path / "b/c")
    parts = ["a", "b", "c", "link", "..", ".", "absent"]
    folders = sorted({os.path.join(tmp_path, "a", *choose(parts, k=k)) for k in (0, 1, 2) * 4})
    search, hits = SearchPath(folders), 0
    for depth in (0, 1, 2, 3) * 60:
        name = "/".join([*choose(parts, k=depth), *choose("xyb")])
        found = search.files(name)
        assert sorted(f for f, _ in found) == [f for f in folders if os.path.isfile(f"{f}/{name}")]
        assert all(os.path.samefile(path, f"{folder}/{name}") for folder, path in found)
        hits += len(found)
    assert hits


def test_a_hit_imports_nothing_that_only_a_miss_needs(project):
    assert project.load() == 1
    late = ("cold_build", "cache.store", "cache.locks", "cache.pruning", "cache.packaged")
    late += ("search_path", "compiler_output", "native.toolchain", "native.link_state", "process")
    forbid = f"sys.modules.update(dict.fromkeys('opbuild.jit.' + name for name in {late}))"
    assert project.load(before=forbid) == 1
    project.set_value(2)
    assert "opbuild.jit.cold_build" in project.start(before=forbid).communicate()[1]
