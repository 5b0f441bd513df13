"""A checkpoint folder: numbered saves, and one small file that names the complete one.

Replacing that file is the only step that changes what a reader sees, so a save can be killed at
any moment.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path

from opbuild.errors import InputError

_VERSION = 1
_POINTER = "latest.json"
_SAVE = re.compile(r"opbuild-save-(\d+)")


def save_folder(root: Path, number: int) -> Path:
    return root / f"opbuild-save-{number}"


def _saves(root: Path) -> dict[int, Path]:
    return {int(match[1]): path for path in root.iterdir() if (match := _SAVE.fullmatch(path.name))}


def reserve(root: Path) -> int:
    """Make the folder for a new save, and return its number."""
    root.mkdir(parents=True, exist_ok=True)
    number = max(_saves(root), default=0) + 1
    save_folder(root, number).mkdir()
    return number


def publish(root: Path, number: int) -> None:
    """Make a finished save the current one, then remove older and abandoned ones."""
    folder = save_folder(root, number)
    draft = folder / _POINTER
    with draft.open("w", encoding="utf-8") as file:
        json.dump({"version": _VERSION, "save": number}, file)
        file.flush()
        os.fsync(file.fileno())
    _sync(folder)
    draft.replace(root / _POINTER)
    _sync(root)
    for other, path in _saves(root).items():
        if other < number:
            shutil.rmtree(path, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def current(root: Path) -> Path:
    """The folder of the last complete save."""
    try:
        pointer = json.loads((root / _POINTER).read_text(encoding="utf-8"))
        version, number = pointer["version"], pointer.get("save")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{root} holds no complete checkpoint: cannot read {_POINTER} ({error}).\n"
            "  Pass the folder that was given to save_checkpoint(). Every rank must see it."
        ) from error
    if version != _VERSION or not isinstance(number, int):
        raise InputError(
            f"{root} is a checkpoint of format {version!r}, and this opbuild reads {_VERSION}.\n"
            "  Load it with the opbuild that wrote it."
        )
    return save_folder(root, number)
