"""The index record of a build: everything a lookup needs to work out the same key."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from opbuild.jit.cache import key
from opbuild.jit.compiler_output import Compiled
from opbuild.jit.spec import BuildSpec

# Our headers in these folders are kernel code, which a bundle must not outlive.
_KERNEL_FOLDERS = ("opbuild/sm90/", "opbuild/device/")
_ASKED_ABOUT = re.compile(rb'__has_include(?:_next)?\s*\(\s*[<"]([^">\n]+)')
_SPELLED = re.compile(rb'#[ \t]*include[ \t]*(?:"|<(?=/))([^">\n]+)')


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


def other_spellings(files: Iterable[Path], roots: Sequence[str]) -> set[str]:
    """Names that a list of the files read leaves out: those only asked about, those in a header's
    own folder, and those that are full paths.
    """
    names: set[str] = set()
    for file in files:
        try:
            text = file.read_bytes()
        except OSError:
            continue
        asked = {os.fsdecode(name) for name in _ASKED_ABOUT.findall(text)}
        quoted = {os.fsdecode(name) for name in _SPELLED.findall(text)}
        parent = str(file.parent)
        nested = [parent[len(root) + 1 :] for root in roots if parent.startswith(root + "/")]
        names |= asked | {os.path.join(sub, name) for sub in nested for name in asked | quoted}
        names.update(filter(os.path.isabs, quoted))
    return names
