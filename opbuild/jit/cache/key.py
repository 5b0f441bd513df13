"""The cache key: what a build read, by content, with no path and no time in it.

A key has two halves. The recipe is known before compiling. The headers are known after, so
the cache keeps their names in an index under the recipe, and a lookup reads those files again.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbuild.errors import BuildError
from opbuild.jit import flags
from opbuild.jit.spec import BuildSpec, Compiler

if TYPE_CHECKING:
    from opbuild.jit.compiler_output import Compiled

FORMAT = 1
BINDING_DIR = os.path.abspath(os.path.join(__file__, "../../../include"))

# By these, a folder holds the headers of the toolkit, of Python or of torch.
_SYSTEM_MARKS = ({"cuda_runtime_api.h"}, {"Python.h"}, {"ATen", "c10", "torch"})

Json = dict[str, Any]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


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


def input_files(spec: BuildSpec) -> list[str]:
    """The files that the recipe holds."""
    every_flag = (*spec.cxx_args, *spec.nvcc_args, *spec.ldflags)
    return [*map(str, spec.sources), *flags.named_files(every_flag)]


def recipe_of(spec: BuildSpec, compiler: Compiler) -> Json:
    """The first half of the key, by part, so that a miss can say which part differed."""
    try:
        files = [[os.path.basename(path), checksum(path)] for path in input_files(spec)]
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
    return [folders.index(folder) for folder in folders]


def search_roots(spec: BuildSpec) -> dict[str, str]:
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
    }
    return {
        f"{kind}{i}": path.rstrip("/") or "/"
        for kind, paths in groups.items()
        for i, path in enumerate(paths)
    }


def environment_includes() -> list[str]:
    lists = (os.environ.get(name, "") for name in ("CPATH", "CPLUS_INCLUDE_PATH"))
    return [os.path.abspath(item) for text in lists for item in text.split(":") if item]


def watch_list(spec: BuildSpec, compiled: Compiled) -> Json:
    """The index record of a build: everything a lookup needs to work out the same key."""
    roots = set(search_roots(spec).values())
    names: set[str] = set()
    binding: set[str] = set()
    for header in (str(Path(header).absolute()) for header in compiled.headers):
        if header.startswith(BINDING_DIR + "/"):
            binding.add(header[len(BINDING_DIR) + 1 :])
        else:
            inside = {header[len(root) + 1 :] for root in roots if header.startswith(root + "/")}
            names |= inside or {header}
    # A header that is included by its full path stays where it is when the op moves.
    names.update(filter(os.path.isabs, compiled.system_headers))
    return {
        "headers": sorted(names),
        # One string, because a hit parses and hashes these hundreds of names several times.
        "system_headers": "\n".join(sorted({*compiled.system_headers, *binding} - names)),
        "binding": binding_checksums(binding),
        "targets": list(spec.cuda_archs),
        "traits": dict(compiled.traits or {}),
    }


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
    names = [name for name in watched["headers"] if name not in found]
    own = len(names)
    names += watched["system_headers"].splitlines()
    tops = [name.partition("/")[0] for name in names]
    seen: set[str] = set()
    for label, root in search_roots(spec).items():
        if root not in seen:
            seen.add(root)
            for name in _present(root, names, tops, None if label.startswith("source") else own):
                found[f"{label}/{name}"] = os.path.join(root, name)
    return found


def _present(root: str, names: Sequence[str], tops: Sequence[str], own: int | None) -> list[str]:
    """The names that are files under `root`. The first `own` of them are the op's."""
    try:
        here = {"..", ".", *os.listdir(root)}
    except OSError:
        here = set(tops)
    else:
        # Images and cluster modules put the toolkit on CPATH. That hides no system header.
        if any(marks <= here for marks in _SYSTEM_MARKS):
            names, tops = names[:own], tops[:own]
    if here.isdisjoint(tops):
        return []
    return [
        name
        for name, top in zip(names, tops, strict=True)
        if top in here and os.path.isfile(f"{root}/{name}")
    ]


def header_checksums(spec: BuildSpec, watched: Mapping[str, Any]) -> dict[str, str]:
    paths = header_paths(spec, watched)
    return {label: _checksum_if_readable(path) for label, path in paths.items()}


def entry_key(recipe: Json, watched: Mapping[str, Any], headers: Mapping[str, str]) -> str:
    return digest([recipe, watched, headers])
