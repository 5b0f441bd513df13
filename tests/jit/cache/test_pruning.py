"""Pruning takes what it is asked to, and only what opbuild made."""

import json
import os
import time

import pytest

import opbuild
from opbuild.errors import InputError
from opbuild.jit.cache import pruning
from opbuild.jit.shipping import bundle
from tests.jit.project import script

DAY = 24 * 3600


class Padding(opbuild.Compiler):
    def compile(self, spec, folder):
        (folder / "blob").write_bytes(bytes(100_000))
        return opbuild.Compiled(folder / "blob")


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


@pytest.fixture
def builder(project, monkeypatch):
    """Its variant DAYS=n was last used n days ago."""
    builder = project.builder(monkeypatch, compiler=Padding())
    for days in (1, 5, 9):
        age(builder.build(DAYS=days).parent, days)
    return builder


def left():
    return [int(entry.variant["DAYS"]) for entry in pruning.list_entries()]


@pytest.mark.parametrize(
    ("limits", "kept"),
    [({}, [1, 5, 9]), ({"max_age": 6 * DAY}, [1, 5]), ({"max_size": 150_000}, [1])],
)
def test_the_least_recently_used_go_first(builder, limits, kept):
    planned = pruning.prune(**limits, dry_run=True)
    assert left() == [1, 5, 9]
    assert pruning.prune(**limits) == planned
    assert left() == kept


def test_a_hit_counts_as_use_and_survivors_still_hit(builder, project, monkeypatch):
    builder.build(DAYS=9)
    pruning.prune(max_age=DAY / 2)
    assert left() == [9]
    assert len(list(project.cache.glob("index/*"))) == 1
    monkeypatch.setenv("OPBUILD_NO_JIT", "1")
    assert builder.build(DAYS=9).exists()


def test_clearing_spares_what_is_not_ours(builder, project, tmp_path):
    name = "0" * 32
    folders = ("", "entries", "index", "tmp", "logs", "locks", "sources", f"entries/mine-{name}")
    theirs = [script(project.cache / folder / "thesis.txt", "keep") for folder in folders]
    theirs.append(script(tmp_path / "outside/manifest.json", "keep"))
    (project.cache / f"entries/link-{name}").symlink_to(theirs[-1].parent)
    (project.entries[0] / "link").symlink_to(theirs[-1].parent)
    for path in theirs:
        age(path, 99)
    assert len(pruning.clear()) == 3
    assert left() == []
    assert [path.read_text() for path in theirs] == ["keep"] * len(theirs)


def test_abandoned_folders_and_damaged_entries_are_swept(builder, project):
    dead, alive = (project.cache / "tmp" / (digit * 32) for digit in "ab")
    dead.mkdir()
    alive.mkdir()
    age(dead, 2)
    builder.build(DAYS=5).write_text("damaged")
    assert [entry.state for entry in pruning.prune()] == ["damaged"]
    assert (dead.exists(), alive.exists(), left()) == (False, True, [1, 9])


def test_a_build_sweeps_up_after_one_that_was_killed_long_ago(builder, project):
    dead = project.cache / "tmp" / ("a" * 32)
    dead.mkdir()
    age(dead, 2)
    builder.build(DAYS=0)
    assert not dead.exists()


def test_entries_of_a_newer_release_are_left_alone(builder, project):
    builder.build(DAYS=5).with_name("manifest.json").write_text(json.dumps({"format": 99}))
    assert pruning.prune() == []
    assert len(list(project.cache.glob("index/*/*"))) == 3


def test_pruning_an_absent_cache_creates_nothing(tmp_path):
    assert pruning.clear(tmp_path / "absent") == []
    assert not (tmp_path / "absent").exists()


def test_a_build_prunes_a_cache_that_has_outgrown_its_limit(builder, monkeypatch):
    monkeypatch.setenv("OPBUILD_CACHE_LIMIT", "250K")
    builder.build(DAYS=9)
    assert left() == [9, 1, 5]
    builder.build(DAYS=0)
    assert sorted(left()) == [0, 9]
    monkeypatch.setenv("OPBUILD_CACHE_LIMIT", "1")
    assert builder.build(DAYS=2).exists()
    assert left() == [2]
    monkeypatch.setenv("OPBUILD_CACHE_LIMIT", "off")
    builder.build(DAYS=3)
    assert sorted(left()) == [2, 3]


def test_a_build_does_not_measure_a_cache_that_is_within_its_limit(builder, monkeypatch):
    measured = []
    monkeypatch.setattr(pruning, "_size", lambda path: measured.append(path) or 0)
    assert [builder.build(DAYS=0).parent] == measured


def test_the_limit_never_applies_to_a_bundle(builder, project, tmp_path, monkeypatch):
    monkeypatch.setenv("OPBUILD_CACHE_LIMIT", "1")
    units = [bundle.Unit(builder.spec(DAYS=days), Padding(), ()) for days in (2, 3)]
    bundle.build_units(units, tmp_path / "out")
    for name in ("OPBUILD_CACHE_DIR", "OPBUILD_PREBUILT"):
        monkeypatch.setenv(name, str(tmp_path / "out"))
    builder.build(DAYS=4)
    assert sorted(left()) == [2, 3, 4]


def test_a_limit_that_is_no_size_is_refused_before_anything_goes(builder, monkeypatch):
    monkeypatch.setenv("OPBUILD_CACHE_LIMIT", "lots")
    with pytest.raises(InputError, match="OPBUILD_CACHE_LIMIT='lots' is not a size"):
        builder.build(DAYS=0)
    assert left() == [1, 5, 9]
