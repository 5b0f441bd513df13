"""The `torch.ops` namespaces of a library. Torch aborts the process when a library repeats a
namespace or an op, so a clash must be found before the library is opened.
"""

from __future__ import annotations

import re
from pathlib import Path

from torch.library import Library

from opbuild import _torch
from opbuild.errors import BuildError
from opbuild.jit.spec import BuildSpec

_SYMBOL = rb"TORCH_LIBRARY_(FRAGMENT_)?static_init_(\w+)"
_MACRO = rb"(?m)^\s*(?:STABLE_)?TORCH_LIBRARY(_FRAGMENT)?\s*\(\s*(\w+)"

_extended_by: set[tuple[str, str]] = set()
"""(namespace, the label of an op that has added to it)"""


def declared(library: Path, spec: BuildSpec) -> tuple[list[str], list[str]]:
    """(the namespaces that it defines, those that it adds to)"""
    found = _in_symbols(library.read_bytes()) or _in_sources(spec)
    defined = {name for is_fragment, name in found if not is_fragment}
    return sorted(defined), sorted({name for _, name in found} - defined)


def _in_symbols(binary: bytes) -> list[tuple[bool, str]]:
    """Each macro leaves a static object, whatever header or other macro it was written in."""
    found = []
    for match in re.finditer(_SYMBOL, binary):
        # A mangled name starts with its length.
        if head := re.search(rb"(\d\d)(STABLE_)?$", binary[match.start() - 9 : match.start()]):
            end = match.start() - len(head[2] or b"") + int(head[1])
            name = binary[match.start(2) : end].decode(errors="replace")
            found.append((True, name.rpartition("_")[0]) if match[1] else (False, name))
    return [item for item in found if item[1].isidentifier()]


def _in_sources(spec: BuildSpec) -> list[tuple[bool, str]]:
    """For a library that was stripped."""
    macros = {"TORCH_EXTENSION_NAME": spec.module_name or spec.identifier, **dict(spec.defines)}
    return [
        (bool(fragment), macros.get(word.decode(), word.decode()))
        for source in spec.sources
        for fragment, word in re.findall(_MACRO, source.read_bytes())
    ]


def require_free(spec: BuildSpec, defined: list[str], extended: list[str]) -> None:
    taken = [name for name in defined if _is_defined(name)]
    taken += [name for name in extended if (name, spec.label) in _extended_by]
    if taken:
        raise BuildError(
            f"{spec.label} defines ops in torch.ops.{taken[0]}, as another library or an earlier "
            "build has in this process. Torch cannot unload a library: restart Python to use the "
            "new build, or rename the namespace."
        )


def record(spec: BuildSpec, namespaces: list[str]) -> None:
    _extended_by.update((name, spec.label) for name in namespaces)


def _is_defined(namespace: str) -> bool:
    """Torch has no query for it, but from Python its refusal is an exception."""
    destroy = _torch.destroy_library
    try:
        destroy(Library(namespace, "DEF"))
    except (RuntimeError, ValueError):
        return True
    return False
