"""Sources that are given as strings."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opbuild import settings
from opbuild.errors import InputError
from opbuild.jit.cache import key, reader, store, trust


def listed(argument: str, value: Any, alone: bool = False) -> list[str]:
    """An argument's strings. `alone`: it is text, and one string may stand for a list."""
    if isinstance(value, str) and alone:
        return [value]
    with contextlib.suppress(TypeError):
        items = [item if alone else os.fspath(item) for item in value or ()]
        if not isinstance(value, str) and all(isinstance(item, str) for item in items):
            return items
    wanted = "a string or a list of strings" if alone else "a list of strings"
    raise InputError(f"{argument} is {value!r}. Pass {wanted}.")


def _contents(files: Mapping[str, str]) -> dict[str, bytes]:
    return {name: text.encode(errors="replace") for name, text in files.items()}


def holds(place: Path, files: Mapping[str, str]) -> bool:
    folder = place / "sources" / key.digest(files)
    try:
        return all((folder / name).read_bytes() == data for name, data in _contents(files).items())
    except OSError:
        return False


def store_text(files: Mapping[str, str], beside: Mapping[str, str]) -> tuple[Path, ...]:
    """Keep the text in the cache, under its digest. A bundle may have it already."""
    root, digest = settings.cache_dir(), key.digest(files)
    for place in (root, *settings.prebuilt_dirs()):
        folder = place / "sources" / digest
        if holds(place, files):
            trust.require_trusted(place, [folder.parent, folder])
            break
    else:
        store.prepare(root)
        with store.writing(root):
            folder = store.make_dir(root, root / "sources" / digest)
            for name, data in _contents({**beside, **files}).items():
                if data:
                    store.write_file(root, folder / name, data)
    if folder.is_relative_to(root):
        reader.mark_used(folder)
    return tuple(folder / name for name in files)
