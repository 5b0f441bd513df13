"""Reading a cache folder. A hit starts no process and takes no lock. See docs/cache.md."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from opbuild.errors import CacheError
from opbuild.jit.cache import key
from opbuild.jit.cache.key import Json
from opbuild.jit.spec import BuildSpec

MANIFEST = "manifest.json"
OBJECT_FACT = "object file of"
"""A build with this fact is a step towards others, and is kept apart from what gets loaded."""
_RECORD_FIELDS = {
    "headers": list,
    "system_headers": str,
    "binding": dict,
    "targets": list,
    "traits": dict,
}

log = logging.getLogger("opbuild.jit")


def _shelf(recipe: Json) -> str:
    return "objects/" if f"{OBJECT_FACT} (compiler)" in recipe else ""


def entry_dir(root: Path, spec: BuildSpec, recipe: Json, entry_key: str) -> Path:
    return root / f"{_shelf(recipe)}entries/{spec.identifier}-{entry_key}"


def log_of(root: Path, entry: Path) -> Path:
    """What the compiler said when it built an entry, if it said anything."""
    return root / "logs" / f"{entry.name}.log"


def index_dir(root: Path, recipe: Json) -> Path:
    return root / f"{_shelf(recipe)}index/{key.digest(recipe)}"


def _read(path: str | Path) -> bytes:
    """Empty if it cannot be read. A pipe in a file's place must not hold up the load."""
    blocks = []
    try:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            while block := os.read(file, 1 << 16):
                blocks.append(block)
        finally:
            os.close(file)
    except OSError:
        return b""
    return b"".join(blocks)


def _parsed(text: bytes) -> Json | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def read_json(path: str | Path) -> Json | None:
    """A JSON object, or None if the file is absent or damaged."""
    return _parsed(_read(path))


def _names_in(folder: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def list_dir(folder: Path) -> list[Path]:
    return [folder / name for name in _names_in(folder)]


def _is_record(record: Json) -> bool:
    return all(isinstance(record.get(name), kind) for name, kind in _RECORD_FIELDS.items())


def _last_used(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def _watch_lists(paths: list[str], targets: list[str]) -> Iterator[tuple[str, Json]]:
    """Index records, those for these targets first, each read only when it is asked for."""
    others = []
    for path in paths:
        text = _read(path)
        record = _parsed(text)
        if not record or not _is_record(record):
            continue
        # A record is named by its digest, which exposes damage. Most are stored as it needs them.
        name = path.rpartition("/")[2]
        if name == f"{key.digest_of(text)}.json" or name == f"{key.digest(record)}.json":
            if record["targets"] == targets:
                yield path, record
            else:
                others.append((path, record))
    yield from others


def read_manifest(entry: Path, expected: list[Json] | None = None) -> Json | None:
    """An entry's manifest, if it is of our format and names only files directly in the entry.

    `expected` is what the caller has just worked out the entry's key from.
    """
    manifest = read_json(f"{entry}/{MANIFEST}")
    if manifest is None or not is_manifest(manifest):
        return None
    parts = [manifest["recipe"], manifest["watched"], manifest["headers"]]
    whole = parts == expected or entry.name.endswith(f"-{key.entry_key(*parts)}")
    return manifest if whole else None


def is_manifest(value: Json) -> bool:
    files, artifact = value.get("files"), value.get("artifact")
    return (
        value.get("format") == key.FORMAT
        and isinstance(files, dict)
        and isinstance(artifact, str)
        and artifact in files
        and not any("/" in name or "\0" in name or name in ("", ".", "..") for name in files)
        and all(isinstance(value.get(part), dict) for part in ("recipe", "watched", "headers"))
        and _is_record(value["watched"])
    )


def verified_artifact(
    entry: Path, expected: list[Json] | None = None, installed: bool = False
) -> Path | None:
    """An entry's artifact, if all its files are whole.

    An installer may have made those of an `installed` entry links, and rewritten its library.
    """
    manifest = read_manifest(entry, expected)
    if manifest is None or (entry.is_symlink() and not installed):
        return None
    try:
        for name, checksum in manifest["files"].items():
            path = f"{entry}/{name}"
            is_file = stat.S_ISREG(os.stat(path, follow_symlinks=installed).st_mode)
            if is_file and key.checksum(path) == checksum:
                continue
            if is_file and installed and name == manifest["artifact"]:
                from opbuild.jit.cache import packaged

                if packaged.code_checksum(path) == manifest.get("code", ""):
                    continue
            return None
    except (OSError, ValueError):
        return None
    return entry / str(manifest["artifact"])


def find(
    root: Path,
    spec: BuildSpec,
    recipe: Json,
    accepts: Callable[[Json], bool],
    *,
    shipped: bool = False,
    note_use: bool = False,
) -> Iterator[Path]:
    """The artifacts in a cache that were built from what the spec's files hold now.

    `shipped`: the folder is a bundle that came with the op.
    """
    index = index_dir(root, recipe)
    paths = [f"{index}/{name}" for name in _names_in(index)]
    if len(paths) > 1:
        # The record that served last is nearly always the one, however many edits came before.
        paths.sort(key=_last_used, reverse=True)
    for path, watched in _watch_lists(paths, list(spec.cuda_archs)):
        if not accepts(watched):
            continue
        headers = key.header_checksums(spec, watched)
        entry = entry_dir(root, spec, recipe, key.entry_key(recipe, watched, headers))
        if artifact := _trusted_artifact(root, entry, [recipe, watched, headers], shipped):
            if note_use:
                mark_used(entry)
                if path != paths[0]:
                    mark_used(path)
            yield artifact


def _trusted_artifact(root: Path, entry: Path, expected: list[Json], shipped: bool) -> Path | None:
    if not (names := _names_in(entry)):
        return None
    parts = str(entry).split("/")
    way = ["/".join(parts[:end]) or "/" for end in range(1, len(parts) + 1)]
    depth = len(str(root).rstrip("/").split("/"))
    inside = [*way[depth:], *(f"{entry}/{name}" for name in names)]
    refusal = None
    try:
        if not _is_private(way[: depth - 1], [str(root), *inside]):
            from opbuild.jit.cache import trust

            trust.require_trusted(root, inside)
        if artifact := verified_artifact(entry, expected):
            return artifact
    except CacheError as error:
        refusal = error
    if shipped:
        from opbuild.jit.cache import packaged

        if running := packaged.running_file(root):
            packaged.require_trusted(root, inside, running)
            if artifact := verified_artifact(entry, expected, installed=True):
                return artifact
            refusal = None
    if refusal:
        raise refusal
    log.info("%s is damaged, and will not be used", entry)
    return None


def _is_private(above: list[str], inside: list[str]) -> bool:
    """The usual case, which leaves `trust` nothing to judge: only we and root can write."""
    users = (0, os.geteuid())
    for count, path in enumerate((*above, *inside)):
        try:
            info = os.lstat(path)
        except OSError:
            return False
        is_sticky_above = count < len(above) and info.st_mode & stat.S_ISVTX
        is_open = info.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_sticky_above
        if is_open or info.st_uid not in users or stat.S_ISLNK(info.st_mode):
            return False
    return True


def mark_used(path: str | Path) -> None:
    """Tell pruning and later lookups that something is wanted. A read-only cache goes without."""
    with contextlib.suppress(OSError):
        os.utime(path)
