"""The cache key: what a build read, by content, with no path and no time in it.

A key has two halves. The recipe is known before compiling. The headers are known after, so
the cache keeps their names in an index under the recipe, and a lookup reads those files again.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from opbuild.errors import BuildError
from opbuild.jit import flags
from opbuild.jit.spec import BuildSpec, Compiler

FORMAT = 1
BINDING_DIR = os.path.abspath(os.path.join(__file__, "../../../include"))

# By these, a folder holds the headers of the toolkit, of Python or of torch.
_SYSTEM_MARKS = ({"cuda_runtime_api.h"}, {"Python.h"}, {"ATen", "c10", "torch"})

Json = dict[str, Any]


def digest(value: object) -> str:
    return digest_of(canonical(value))


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def digest_of(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:32]


def checksum(path: str | os.PathLike[str]) -> str:
    state = hashlib.sha256()
    # No file object, and blocks small enough for malloc to reuse: this is much of a hit's time.
    file = os.open(path, os.O_RDONLY)
    try:
        while block := os.read(file, 1 << 16):
            state.update(block)
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(file)
    return state.hexdigest()


def input_files(spec: BuildSpec, compiler: Compiler | None = None) -> list[str]:
    """The sources, and the files that flags name. With a compiler, those that its recipe holds."""
    ldflags = () if compiler and compiler._asks_the_linker else spec.ldflags
    every_flag = (*spec.cxx_args, *spec.nvcc_args, *ldflags)
    return [*map(str, spec.sources), *flags.named_files(every_flag)]


def recipe_of(spec: BuildSpec, compiler: Compiler) -> Json:
    """The first half of the key, by part, so that a miss can say which part differed."""
    try:
        files = [[os.path.basename(path), checksum(path)] for path in input_files(spec, compiler)]
    except OSError as error:
        raise BuildError(
            f"{spec.label} cannot read {error.filename}: {error.strerror}.\n"
            "  Check sources(): a relative path starts at the folder of the builder's file."
        ) from None
    return {
        "format": FORMAT,
        "name": spec.name,
        "variant": dict(spec.defines),
        "sources": files,
        "C++ flags": flags.without_paths(spec.cxx_args),
        "nvcc flags": flags.without_paths(spec.nvcc_args),
        "linker flags": flags.without_paths(spec.ldflags),
        "include order": _include_order(spec),
        "links torch": spec.links_torch,
        "module": spec.module_name,
        **{f"{name} (compiler)": value for name, value in compiler.facts(spec).items()},
    }


def _include_order(spec: BuildSpec) -> list[int]:
    """Which search folders are the same one, which decides where a header is found."""
    folders = [path for label, path in search_roots(spec).items() if not label.startswith("env")]
    first: dict[str, int] = {}
    return [first.setdefault(folder, i) for i, folder in enumerate(folders)]


def search_roots(spec: BuildSpec, reported: Sequence[str] = ()) -> dict[str, str]:
    """The folders where the op's own headers may be, under labels that survive a move."""
    every_flag = (*spec.cxx_args, *spec.nvcc_args)
    groups = {
        "source": [os.path.dirname(source) for source in spec.sources],
        "include": list(map(str, spec.include_paths)),
        "flag": [
            path if flag in flags.INCLUDE_FLAGS else os.path.dirname(path)
            for flag, path in flags.split_paths(every_flag)
            if path and flag != "-L" and os.path.isabs(path)
        ],
        "env": environment_includes(),
        "reported": reported,
    }
    return {
        f"{kind}{i}": path.rstrip("/") or "/"
        for kind, paths in groups.items()
        for i, path in enumerate(paths)
    }


def environment_includes() -> list[str]:
    lists = (os.environ.get(name, "") for name in ("CPATH", "CPLUS_INCLUDE_PATH"))
    return [os.path.abspath(item) for text in lists for item in text.split(":") if item]


def binding_checksums(names: Iterable[str]) -> dict[str, str]:
    """Our own headers. They decide a rebuild in the cache, but a bundle outlives their release."""
    return {name: _checksum_if_readable(f"{BINDING_DIR}/{name}") for name in sorted(names)}


def _checksum_if_readable(path: str) -> str:
    try:
        return checksum(path)
    except OSError:
        return "unreadable"


def header_paths(spec: BuildSpec, watched: Mapping[str, Any]) -> dict[str, str]:
    """Every file that answers to a watched name now, by label.

    Each name is tried in each folder, so that a new header which hides an old one is noticed.
    """
    found = {name: name for name in watched["headers"] if os.path.isabs(name)}
    own = [name for name in watched["headers"] if name not in found]
    for name in watched.get("kernel_headers", ()):
        found[f"opbuild/{name}"] = f"{BINDING_DIR}/{name}"
    labels: dict[str, str] = {}
    for label, root in search_roots(spec, watched.get("folders", ())).items():
        labels.setdefault(root, label)
    # Most folders hide none of the hundreds of system headers, which one listing shows.
    listings = {root: _listing(root, label.startswith("source")) for root, label in labels.items()}
    hiding = [root for root, here in listings.items() if here != set()]
    system = _starting_with(watched["system_headers"], listings.values())
    for roots, names in ((list(labels), own), (hiding, system)):
        for root, name, path in files_in(roots, names):
            found[f"{labels[root]}/{name}"] = path
    return found


def _listing(root: str, holds_a_source: bool) -> set[str] | None:
    """The names in a folder by which it could hide a system header. None if it will not say."""
    try:
        here = {"..", ".", *os.listdir(root)}
    except OSError as error:
        return None if isinstance(error, PermissionError) else set()
    # Images and cluster modules put the toolkit on CPATH. That hides no system header.
    is_system = not holds_a_source and any(marks <= here for marks in _SYSTEM_MARKS)
    return set() if is_system else here


def _starting_with(lines: str, listings: Collection[set[str] | None]) -> list[str]:
    """The names whose first part is in one of the listings."""
    if None in listings:
        return lines.splitlines()
    tops = {name for here in listings for name in here or ()}
    text = f"\n{lines}"
    if len(tops) < 32 and not any(f"\n{top}" in text for top in tops):
        return []  # Quicker than splitting them.
    return [name for name in lines.splitlines() if name.partition("/")[0] in tops]


def files_in(folders: Sequence[str], names: Sequence[str]) -> list[tuple[str, str, str]]:
    """(folder, name, path) of each file that one of the names means in one of the folders."""
    if len(folders) <= 2 or len(names) <= 2:
        tried = ((folder, name, f"{folder}/{name}") for folder in folders for name in names)
        return [file for file in tried if os.path.isfile(file[2])]
    from opbuild.jit.search_path import SearchPath

    search = SearchPath(folders)
    return [(folder, name, path) for name in names for folder, path in search.files(name)]


def header_checksums(spec: BuildSpec, watched: Mapping[str, Any]) -> dict[str, str]:
    paths = header_paths(spec, watched)
    sums = {path: _checksum_if_readable(path) for path in set(paths.values())}
    return {label: sums[path] for label, path in paths.items()}


def entry_key(recipe: Json, watched: Mapping[str, Any], headers: Mapping[str, str]) -> str:
    return digest([recipe, watched, headers])
