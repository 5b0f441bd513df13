"""A checkpoint folder: numbered saves, and one small file that names the complete one.

Replacing that file is the only step that changes what a reader sees, so a save can be killed at
any moment.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from opbuild.deepcompile.checkpoint.storage import Checksum, Location
from opbuild.errors import InputError, OpBuildError

_VERSION = 2
_POINTER = "latest.json"
_SAVE = re.compile(r"opbuild-save-(\d+)")


@dataclass(frozen=True)
class Save:
    version: int
    number: int
    checksums: Mapping[str, Checksum]


def save_folder(root: Location, number: int) -> Location:
    return root / f"opbuild-save-{number}"


def _numbers(root: Location) -> set[int]:
    root.fs.invalidate_cache()
    try:
        paths = root.fs.ls(root.path, detail=False)
    except FileNotFoundError:  # an object store has no empty folders
        return set()
    names = (os.path.basename(path.rstrip("/")) for path in paths)
    return {int(match[1]) for name in names if (match := _SAVE.fullmatch(name))}


def discard(root: Location, number: int) -> None:
    with contextlib.suppress(OSError):  # the next save tries again
        root.fs.invalidate_cache()
        root.fs.rm(save_folder(root, number).path, recursive=True)


def _abandoned(root: Location, numbers: set[int]) -> set[int]:
    """The saves that were never published."""
    try:
        return {number for number in numbers if number > current(root).number}
    except InputError:
        # The pointer may only be lost or damaged, so keep what torch finished writing.
        whole = {n for n in numbers if (save_folder(root, n) / ".metadata").size() is not None}
        return numbers - whole


def reserve(root: Location) -> int:
    """Make room and a folder for a new save, and return its number."""
    root.fs.makedirs(root.path, exist_ok=True)
    numbers = _numbers(root)
    for abandoned in _abandoned(root, numbers):
        discard(root, abandoned)
    number = max(numbers, default=0) + 1
    root.fs.makedirs(save_folder(root, number).path)
    return number


def draft(root: Location, number: int, checksums: Mapping[str, Checksum]) -> None:
    """Check that every rank's files have arrived, and write the pointer that `publish` moves."""
    folder = save_folder(root, number)
    for name, checksum in checksums.items():
        if (folder / name).size() != checksum["bytes"]:
            raise OpBuildError(
                f"Another rank wrote {folder / name}, and rank 0 does not see it.\n"
                "  Save to a folder that all hosts share, or to a URL."
            )
    with (folder / _POINTER).open("wb") as file:
        file.write(json.dumps({"version": _VERSION, "save": number, "files": checksums}).encode())
    _sync(folder / _POINTER)
    _sync(folder)


def publish(root: Location, number: int) -> None:
    """Make a drafted save the current one, then remove older ones."""
    root.fs.mv((save_folder(root, number) / _POINTER).path, (root / _POINTER).path)
    _sync(root)
    for other in _numbers(root):
        if other < number:
            discard(root, other)


def _sync(location: Location) -> None:
    if location.is_local:
        descriptor = os.open(location.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def current(root: Location) -> Save:
    """The last complete save."""
    root.fs.invalidate_cache()
    try:
        with (root / _POINTER).open() as file:
            pointer = json.load(file)
        if (version := pointer["version"]) in (1, _VERSION):
            files = pointer["files"] if version > 1 else {}
            sums = {
                name: Checksum(bytes=entry["bytes"], crc32=entry["crc32"])
                for name, entry in files.items()
            }
            return Save(version, int(pointer["save"]), sums)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{root} holds no complete checkpoint: cannot read {_POINTER} ({error!r}).\n"
            "  Pass the folder that was given to save_checkpoint(). Every rank must see it."
        ) from error
    raise InputError(
        f"{root} is a checkpoint of format {version!r}, and this opbuild reads 1 and {_VERSION}.\n"
        "  Load it with the opbuild that wrote it."
    )
