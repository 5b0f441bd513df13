"""Reading a cache folder. A hit starts no process and takes no lock. See docs/cache.md."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from opbuild.jit.cache import key
from opbuild.jit.cache.key import Json
from opbuild.jit.cache.trust import require_trusted
from opbuild.jit.spec import BuildSpec

MANIFEST = "manifest.json"
_RECORD_FIELDS = {
    "headers": list,
    "system_headers": str,
    "binding": dict,
    "targets": list,
    "traits": dict,
}

log = logging.getLogger("opbuild.jit")


def entry_dir(root: Path, spec: BuildSpec, entry_key: str) -> Path:
    return root / "entries" / f"{spec.identifier}-{entry_key}"


def index_dir(root: Path, recipe: Json) -> Path:
    return root / "index" / key.digest(recipe)


def read_json(path: Path) -> Json | None:
    """A JSON object, or None if the file is absent or damaged."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            value = json.loads(file.read() or b"")
    except (OSError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def list_dir(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except OSError:
        return []


def _is_record(record: Json) -> bool:
    return all(isinstance(record.get(name), kind) for name, kind in _RECORD_FIELDS.items())


def watch_lists(root: Path, recipe: Json) -> Iterator[Json]:
    """The index records of a recipe. A record is named by its digest, which exposes damage."""
    folder = index_dir(root, recipe)
    for path in list_dir(folder):
        record = read_json(path)
        whole = record is not None and path.name == f"{key.digest(record)}.json"
        if record and whole and _is_record(record):
            yield record


def read_manifest(entry: Path) -> Json | None:
    """An entry's manifest, if it is of our format and names only files directly in the entry."""
    manifest = read_json(entry / MANIFEST)
    if manifest is None or not is_manifest(manifest):
        return None
    entry_key = key.entry_key(manifest["recipe"], manifest["watched"], manifest["headers"])
    return manifest if entry.name.endswith(f"-{entry_key}") else None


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


def verified_artifact(entry: Path) -> Path | None:
    """An entry's artifact, if all its files are whole."""
    manifest = read_manifest(entry)
    if manifest is None:
        return None
    try:
        for name, expected in manifest["files"].items():
            path = entry / name
            if path.is_symlink() or not path.is_file() or key.checksum(path) != expected:
                log.info("%s is damaged, and will not be used", path)
                return None
    except (OSError, ValueError):
        return None
    return entry / str(manifest["artifact"])


def find(
    root: Path, spec: BuildSpec, recipe: Json, accepts: Callable[[Json], bool]
) -> Iterator[Path]:
    """The artifacts in a cache that were built from what the spec's files hold now."""
    records = list(watch_lists(root, recipe))
    if records:
        require_trusted(root)
    for watched in sorted(records, key=lambda record: record["targets"] != list(spec.cuda_archs)):
        if not accepts(watched):
            continue
        headers = key.header_checksums(spec, watched)
        entry = entry_dir(root, spec, key.entry_key(recipe, watched, headers))
        artifact = None if entry.is_symlink() else verified_artifact(entry)
        if artifact is not None:
            require_trusted(root, [entry.parent, entry, *list_dir(entry)])
            yield artifact


def mark_used(entry: Path) -> None:
    """Tell pruning that an entry is wanted. A read-only cache goes without."""
    with contextlib.suppress(OSError):
        os.utime(entry)
