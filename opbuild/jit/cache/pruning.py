"""Listing and pruning a cache. Safe beside loads and builds; deletes only what opbuild made."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from opbuild import settings
from opbuild.errors import InputError
from opbuild.jit.cache import key, reader, store

_HEX = "[0-9a-f]{32}"
_ENTRY = re.compile(rf"\w+-{_HEX}")
_TRITON = re.compile(rf"[A-Z2-7]{{52}}|{_HEX}{_HEX}")
_USAGE = "usage.json"
# Counts that raced, and Triton's own files, are made up for by measuring this often.
_RECOUNT_S = 24 * 3600

log = logging.getLogger("opbuild.jit")


@dataclass(frozen=True)
class Entry:
    path: Path
    name: str
    variant: dict[str, str]
    targets: list[str]
    size: int
    last_used: float
    state: str
    """"ok", "damaged", or "other format" for an entry of another release."""
    source: str = ""
    """The name of the source, if this is an object file that later builds may reuse."""


def list_entries(root: Path | None = None, *, objects: bool = False) -> list[Entry]:
    """A cache's entries, most recently used first. Triton's own files appear as "triton"."""
    found = []
    for path in _paths(root or settings.cache_dir(), objects):
        with contextlib.suppress(OSError):
            if entry := _describe(path):
                found.append(entry)
    return sorted(found, key=lambda entry: -entry.last_used)


def _paths(root: Path, objects: bool = True) -> Iterator[Path]:
    yield from _matching(root / "entries", _ENTRY)
    yield from _matching(root / "triton", _TRITON)
    if objects:
        yield from _matching(root / "objects/entries", _ENTRY)


def _size(path: Path) -> int:
    return sum(file.lstat().st_size for file in path.rglob("*") if not file.is_dir())


def _usage(root: Path) -> tuple[int, float]:
    """(about how many bytes the cache holds, when it was last measured)"""
    usage = reader.read_json(root / _USAGE) or {}
    size, measured = usage.get("bytes"), usage.get("measured")
    return (size, measured) if isinstance(size, int) and isinstance(measured, float) else (0, 0.0)


def _note_usage(root: Path, size: int, measured: float) -> None:
    with contextlib.suppress(OSError):
        usage = json.dumps({"bytes": size, "measured": measured})
        store.write_file(root, root / _USAGE, usage.encode())


def count_in(root: Path, entry: Path) -> None:
    """Add a new entry to a running total, so that a build need not measure the whole cache."""
    with contextlib.suppress(OSError):
        size, measured = _usage(root)
        _note_usage(root, size + _size(entry), measured)


def keep_within(root: Path, limit: int, spare: Path) -> None:
    """If the cache has outgrown the limit, remove what was used least recently."""
    size, measured = _usage(root)
    if size <= limit and 0 <= time.time() - measured < _RECOUNT_S:
        return
    found = []
    for path in _paths(root):
        with contextlib.suppress(OSError):
            if path.parent.name == "triton" or os.path.lexists(path / reader.MANIFEST):
                found.append((path.stat().st_mtime, _size(path), path))
    size = sum(item[1] for item in found)
    if size > limit:
        log.info("pruning %s, which has outgrown OPBUILD_CACHE_LIMIT", root)
        for _, length, path in sorted(found):
            # Some room is left, or a full cache would be measured at every build.
            if size > 0.9 * limit and path != spare:
                with contextlib.suppress(OSError):
                    store.discard(root, path)
                    size -= length
        _sweep(root, store.ABANDONED_S)
    _note_usage(root, size, time.time())


def prune(
    root: Path | None = None,
    *,
    max_size: int | None = None,
    max_age: float | None = None,
    dry_run: bool = False,
) -> list[Entry]:
    """Remove damaged entries, those unused for `max_age` seconds, and the least recently used
    ones beyond `max_size` bytes. Also sweeps up after killed builds. Returns what went.
    """
    if (max_size or 0) < 0 or (max_age or 0) < 0:
        raise InputError("A size or an age cannot be negative. Give zero or more.")
    root = root or settings.cache_dir()
    now, kept, doomed = time.time(), 0, []
    for entry in list_entries(root, objects=True):
        if entry.state == "damaged" or (max_age is not None and now - entry.last_used >= max_age):
            doomed.append(entry)
            continue
        kept += entry.size
        if max_size is not None and (kept > max_size or max_size == 0):
            doomed.append(entry)
    if dry_run or not (doomed or (root / "entries").is_dir()):
        return doomed
    with store.writing(root):
        store.make_dir(root, root / "tmp")
        removed = [entry for entry in doomed if store.discard(root, entry.path)]
    _unlink(root / _USAGE)
    _sweep(root, 0 if max_size == 0 else min(max_age or store.ABANDONED_S, store.ABANDONED_S))
    return removed


def clear(root: Path | None = None, *, dry_run: bool = False) -> list[Entry]:
    """Remove every entry and log. Builds under way go on, and publish when they finish."""
    return prune(root, max_size=0, dry_run=dry_run)


def _matching(folder: Path, pattern: re.Pattern[str] | str) -> Iterator[Path]:
    """What bears a name that we give. Links are never ours."""
    for path in reader.list_dir(folder):
        if re.fullmatch(pattern, path.name) and not path.is_symlink():
            yield path


def _describe(path: Path) -> Entry | None:
    used = path.stat().st_mtime
    size = _size(path)
    if path.parent.name == "triton":
        return Entry(path, "triton", {}, [], size, used, "ok")
    name = path.name.rpartition("-")[0]
    if manifest := reader.read_manifest(path):
        recipe, state = manifest["recipe"], "ok" if reader.verified_artifact(path) else "damaged"
        targets = manifest["watched"]["targets"]
        source = recipe["sources"][0][0] if f"{reader.OBJECT_FACT} (compiler)" in recipe else ""
        return Entry(path, recipe["name"], recipe["variant"], targets, size, used, state, source)
    if not os.path.lexists(path / reader.MANIFEST):
        return None  # Nothing shows that it is ours. If it is, the next build replaces it.
    version = (reader.read_json(path / reader.MANIFEST) or {}).get("format", key.FORMAT)
    return Entry(
        path, name, {}, [], size, used, "damaged" if version == key.FORMAT else "other format"
    )


def _sweep(root: Path, log_age: float) -> None:
    for path in _matching(root / "logs", rf"\w+-{_HEX}\.log"):
        if store.older_than(path, log_age) and not (root / "entries" / path.stem).is_dir():
            _unlink(path)
    # Inline sources are written again on demand, but a build may be reading a recent one.
    for folder in ("tmp", "sources"):
        store.sweep_abandoned(root, folder)
    for path in _matching(root / "locks", rf"{_HEX}\.lock"):
        # Deleting a lock that somebody has just opened costs a duplicate build at worst.
        with contextlib.suppress(OSError, NotImplementedError), filelock.FileLock(path, timeout=0):
            _unlink(path.with_suffix(".json"))
            _unlink(path)
    for shelf in (root, root / "objects"):
        _sweep_index(root, shelf)


def _sweep_index(root: Path, shelf: Path) -> None:
    # Records first: an entry is published before its record, so each has its entry by now.
    folders = list(_matching(shelf / "index", _HEX))
    records = [record for folder in folders for record in _matching(folder, rf"{_HEX}\.json")]
    wanted = set()
    for path in _matching(shelf / "entries", _ENTRY):
        if manifest := reader.read_manifest(path):
            name = f"{key.digest(manifest['watched'])}.json"
            wanted.add(reader.index_dir(root, manifest["recipe"]) / name)
        elif (reader.read_json(path / reader.MANIFEST) or {}).get(
            "format", key.FORMAT
        ) != key.FORMAT:
            return  # Another release shares this cache, and we cannot tell which records are its.
    for record in set(records) - wanted:
        _unlink(record)
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
