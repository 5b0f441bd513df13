"""The paths inside compiler flags."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

INCLUDE_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter")
HEADER_FLAGS = ("-include", "-imacros")
_PATH_FLAGS = (*INCLUDE_FLAGS, "-L", *HEADER_FLAGS)
# Each hands the next argument to another tool, so the two must stay together as they are.
_FORWARDING = ("-Xcompiler", "--compiler-options", "-Xptxas", "--ptxas-options", "-Xclang")
_HOST_FLAGS = ("-ccbin", "--compiler-bindir")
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
        if flag in _FORWARDING:
            yield from ((flag, None), (next(rest, ""), None))
        elif name in _LONG_FLAGS:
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
            # As in `-include cstdint`, a header that is not here is left to the include path.
            searched = flag in HEADER_FLAGS and not os.path.exists(base / path)
            result += [flag, path if searched else str(base / path)]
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
    result = []
    for flag, path in split_paths(flags):
        linked_in = os.path.isabs(flag) and flag.endswith(_LINKED_IN)
        result.append(os.path.basename(flag) if linked_in else flag)
        if path and not os.path.isabs(path):
            result.append(path)
    return result


def unforwarded(flags: Sequence[str]) -> list[str]:
    """The flags that the compiler itself reads, without those that it hands to another tool."""
    return [flag for i, flag in enumerate(flags) if not i or flags[i - 1] not in _FORWARDING]


def split_host(nvcc_flags: Iterable[str]) -> tuple[str, list[str]]:
    """(the host compiler that nvcc's flags name or "", the other flags)"""
    host, others, rest = "", [], iter(nvcc_flags)
    for flag in rest:
        name, _, value = flag.partition("=")
        if name in _HOST_FLAGS:
            host = value or next(rest, "")
        else:
            others.append(flag)
    return host, others


def library_dirs(flags: Iterable[str]) -> list[str]:
    return [path for flag, path in split_paths(flags) if path and flag == "-L"]


def link_more(ldflags: Iterable[str]) -> bool:
    """Whether the flags can bring more into a link than the compiler's own libraries."""
    return any(flag != "-fopenmp" for flag in ldflags)


def _archives_on_library_path(name: str) -> list[str]:
    folders = filter(None, os.environ.get("LIBRARY_PATH", "").split(":"))
    paths = [os.path.abspath(os.path.join(folder, name)) for folder in folders]
    return [path for path in paths if not os.path.exists(f"{path.removesuffix('.a')}.so")]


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
            found += _archives_on_library_path(name)
        elif path is not None:
            found.append(path)
        elif not flag.startswith("-D") and "/" in flag:
            found += dict.fromkeys([flag, *re.split(r"[,=@]", flag)])
    return [
        path
        for path in found
        if os.path.isabs(path) and not re.search(r"\.so(\.\d+)*$", path) and os.path.isfile(path)
    ]
