"""The index record of a build: everything a lookup needs to work out the same key."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from opbuild.jit.cache import key
from opbuild.jit.compiler_output import Compiled
from opbuild.jit.spec import BuildSpec

# Our headers in these folders are kernel code, which a bundle must not outlive.
_KERNEL_FOLDERS = ("opbuild/sm90/", "opbuild/device/")


def watch_list(spec: BuildSpec, compiled: Compiled) -> key.Json:
    folders = list(map(str, compiled.include_dirs))
    roots = set(key.search_roots(spec, folders).values())
    names: set[str] = set()
    ours: set[str] = set()
    for header in (str(Path(header).absolute()) for header in compiled.headers):
        if header.startswith(key.BINDING_DIR + "/"):
            ours.add(header[len(key.BINDING_DIR) + 1 :])
        else:
            names |= names_under(roots, header) or {header}
    # A header that is included by its full path stays where it is when the op moves.
    names.update(filter(os.path.isabs, compiled.system_headers))
    kernels = {name for name in ours if os.path.normpath(name).startswith(_KERNEL_FOLDERS)}
    optional = {"kernel_headers": sorted(kernels), "folders": folders}
    return {
        "headers": sorted(names),
        # One string, because a hit parses and hashes these hundreds of names several times.
        "system_headers": "\n".join(sorted({*compiled.system_headers, *ours} - names)),
        "binding": key.binding_checksums(ours - kernels),
        "targets": list(spec.cuda_archs),
        "traits": dict(compiled.traits or {}),
        **{field: value for field, value in optional.items() if value},
    }


def names_under(roots: Collection[str], path: str) -> set[str]:
    """What a file is called from each of the folders that it lies in."""
    return {path[at + 1 :] for at, mark in enumerate(path) if mark == "/" and path[:at] in roots}
