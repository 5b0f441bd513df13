"""`opbuild cache`."""

import os
import time
from pathlib import Path

import pytest

DAY = 86400


@pytest.fixture
def entries(cli, ops):
    """Three entries of about 11 kB, last used 0, 10 and 20 days ago."""
    builds = cli("build", f"{ops}:Blobs", "--json").json["builds"]
    folders = [Path(build["path"]).parent for build in builds]
    for n, folder in enumerate(folders):
        os.utime(folder, (time.time() - 10 * n * DAY,) * 2)
    return folders


def left(entries):
    return [folder.exists() for folder in entries]


def test_ls_lists_the_most_recently_used_first(cli, entries, cache):
    listed = cli("cache", "ls", "--json").json
    assert [entry["path"] for entry in listed["entries"]] == list(map(str, entries))
    on_disk = sum(file.stat().st_size for folder in entries for file in folder.iterdir())
    assert (listed["format"], listed["dir"], listed["bytes"]) == (1, str(cache), on_disk)
    lines = cli("cache", "ls").out.splitlines()
    assert "just now" in lines[1] and "20 days ago" in lines[3] and "3 entries" in lines[4]


@pytest.mark.parametrize(
    ("option", "kept"),
    [
        (("--max-age", "15d"), 2),
        (("--max-age", "1w"), 1),
        (("--max-age", "500h"), 3),
        (("--max-size", "25K"), 2),
        (("--max-size", "0.015 MB"), 1),
        (("--max-size", "1GiB"), 3),
        (("--max-size", "0"), 0),
        (("--max-size", "25k", "--max-age", "1d"), 1),
        ((), 3),
    ],
)
def test_prune_keeps_the_recently_used(cli, entries, option, kept):
    removed = cli("cache", "prune", *option, "--json").json["removed"]
    assert left(entries) == [True] * kept + [False] * (3 - kept)
    assert [entry["path"] for entry in removed] == list(map(str, entries[kept:]))


def test_a_damaged_entry_is_shown_and_pruned(cli, entries):
    (entries[1] / "blob").unlink()
    assert cli("cache", "ls").out.count(" damaged\n") == 1
    assert "Removed 1 entry" in cli("cache", "prune").out
    assert left(entries) == [True, False, True]


@pytest.mark.parametrize("command", [("clear",), ("prune", "--max-size", "1")])
def test_a_dry_run_removes_nothing(cli, entries, command):
    assert "Would remove 3 entries" in cli("cache", *command, "--dry-run").out
    assert all(left(entries))


def test_clear_removes_only_what_opbuild_made(cli, entries, cache):
    mine = cache / "entries" / "notes.txt"
    mine.write_text("mine")
    assert "Removed 3 entries" in cli("cache", "clear").out
    assert not any(left(entries)) and mine.read_text() == "mine"


def test_dir_names_another_cache(cli, ops, entries):
    cli("build", f"{ops}:Blobs", "--out", "bundle")
    assert "Removed 3 entries" in cli("cache", "clear", "--dir", "bundle").out
    assert all(left(entries))


@pytest.mark.parametrize("command", ["ls", "prune", "clear"])
def test_an_absent_cache_is_empty_and_stays_absent(cli, cache, command):
    run = cli("cache", command)
    assert run.code == 0 and "0 entries" in run.out and not cache.exists()


@pytest.mark.parametrize(
    "option",
    [
        "--max-age=30",
        "--max-age=6M",
        "--max-age=-1d",
        "--max-age=",
        "--max-size=lots",
        "--max-size=2X",
        "--max-size=1e3",
        "--dir=nowhere",
    ],
)
def test_a_limit_that_is_not_understood_removes_nothing(cli, entries, option):
    run = cli("cache", "prune", option)
    assert run.code == 2 and option.partition("=")[0] in run.err
    assert all(left(entries))
