"""Files of further flags. No tool reports that it read one, so they are followed here."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

_NVCC_FLAGS = ("-optf", "--options-file")


def expanded(flags: Iterable[str], within: tuple[str, ...] = ()) -> list[str]:
    """The flags with each `@file` replaced by what it holds, as a compiler or a linker does."""
    result = []
    for flag in flags:
        held = _words(flag[1:]) if flag.startswith("@") and flag not in within else None
        result += [flag] if held is None else expanded(held, (*within, flag))
    return result


def reached_by(flags: Iterable[str]) -> dict[str, list[str]]:
    """Every option file that the flags lead to, for whichever tool, with the flags inside it."""
    found: dict[str, list[str]] = {}
    pending = list(_files(flags))
    while pending:
        if (path := pending.pop()) not in found:
            found[path] = _words(path) or []
            pending += _files(found[path])
    return found


def named_in(flags: Iterable[str]) -> list[str]:
    return [flag for words in reached_by(flags).values() for flag in words]


def _files(flags: Iterable[str]) -> Iterator[str]:
    previous = ""
    for flag in flags:
        name, _, value = flag.partition("=")
        if previous in _NVCC_FLAGS or name in _NVCC_FLAGS:
            yield from (value if name in _NVCC_FLAGS else flag).split(",")
        elif "@" in flag and not flag.startswith("-D"):
            rest = flag.partition("@")[2]
            yield from (rest, *(part.removeprefix("@") for part in rest.split(",")))
        previous = flag


def _words(path: str) -> list[str] | None:
    try:
        text = os.fsdecode(Path(path).read_bytes()) if os.path.isabs(path) else None
        return None if text is None else shlex.split(text)
    except OSError:
        return None
    except ValueError:  # An open quote, which the tools let pass.
        return (text or "").split()
