"""The paths inside compiler flags."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

INCLUDE_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter")
_PATH_FLAGS = (*INCLUDE_FLAGS, "-L", "-include", "-imacros")
_LONG_FLAGS = {
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--pre-include": "-include",
    "--library-path": "-L",
}
_LINKED_IN = (".a", ".o")


def split_paths(flags: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Each flag with the path that it takes, or with None. "-Ix" and "-I", "x" read alike."""
    rest = iter(flags)
    for flag in rest:
        name, _, value = flag.partition("=")
        if name in _LONG_FLAGS:
            yield _LONG_FLAGS[name], value or next(rest, "")
        elif flag.startswith(_PATH_FLAGS) and not flag.startswith("-include-"):
            name = next(name for name in _PATH_FLAGS if flag.startswith(name))
            yield name, flag[len(name) :].removeprefix("=") or next(rest, "")
        else:
            yield flag, None


def anchored(flags: Iterable[str], base: Path) -> tuple[str, ...]:
    """The flags without empty ones, and with relative paths starting at `base`."""
    result: list[str] = []
    for flag, path in split_paths(flag for flag in flags if flag):
        if path is not None:
            result += [flag, str(base / path)]
        elif flag.startswith("@"):
            result.append(f"@{base / flag[1:]}")
        elif not flag.startswith("-") and flag.endswith((*_LINKED_IN, ".so")):
            result.append(str(base / flag))
        else:
            result.append(flag)
    return tuple(result)


def include_dirs(flags: Iterable[str]) -> list[str]:
    return [path for flag, path in split_paths(flags) if path and flag in INCLUDE_FLAGS]


def without_paths(flags: Iterable[str]) -> list[str]:
    """The flags less the paths whose content is in the key, so that a moved tree still hits."""
    return [
        os.path.basename(flag) if os.path.isabs(flag) and flag.endswith(_LINKED_IN) else flag
        for flag, _ in split_paths(flags)
    ]


def library_dirs(flags: Iterable[str]) -> list[str]:
    return [path for flag, path in split_paths(flags) if path and flag == "-L"]


def named_files(flags: Sequence[str]) -> list[str]:
    """Files whose content the flags bring into the result: archives, scripts, option files.

    Shared libraries are left out, because they are read when the op is loaded.
    """
    folders = library_dirs(flags)
    found: list[str] = []
    for flag, path in split_paths(flags):
        if flag.startswith("-l"):
            name = flag[3:] if flag.startswith("-l:") else f"lib{flag[2:]}.a"
            found += [os.path.join(folder, name) for folder in folders]
        elif path is not None:
            found.append(path)
        elif not flag.startswith("-D") and "/" in flag:
            found += dict.fromkeys([flag, *re.split(r"[,=@]", flag)])
    return [
        path
        for path in found
        if os.path.isabs(path) and not re.search(r"\.so(\.\d+)*$", path) and os.path.isfile(path)
    ]
