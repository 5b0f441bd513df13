"""Opening a built library. Its file name says what it is: see `library_name`."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from opbuild.jit.spec import BuildSpec

_PLAIN = "plain-library.so"
_plainly_named: dict[str, Path] = {}


def library_name(binary: bytes) -> str:
    """MODULE.so for a library that defines a Python module, else a fixed name."""
    match = re.search(rb"\0PyInit_(\w+)\0", binary)
    return f"{match[1].decode()}.so" if match else _PLAIN


def open_library(path: Path, spec: BuildSpec) -> Any:
    """A Python module; or `torch.ops.NAMESPACE`; or, for a plain C library, a ctypes handle."""
    if spec.links_torch or "-fopenmp" in spec.ldflags:
        # Torch brings libtorch and libgomp, and sharing its libgomp shares its threads.
        importlib.import_module("torch")
    try:
        if spec.links_torch:
            return _open_with_torch(path, spec)
        if path.name != _PLAIN:
            return _import(path, spec)
        import ctypes

        return ctypes.CDLL(str(path))
    except (ImportError, OSError) as error:
        from opbuild.jit.native.load_failure import explained

        raise explained(spec, str(error.__cause__ or error)) from error


def _open_with_torch(path: Path, spec: BuildSpec) -> Any:
    from opbuild.jit.native import namespaces

    torch = importlib.import_module("torch")
    defined, extended = namespaces.declared(path, spec)
    namespaces.require_free(spec, defined, extended)
    module = torch.ops.load_library(str(path)) if path.name == _PLAIN else _import(path, spec)
    namespaces.record(spec, [*defined, *extended])
    return module or (getattr(torch.ops, defined[0]) if len(defined) == 1 else torch.ops)


def _import(path: Path, spec: BuildSpec) -> Any:
    # CPython and pybind11 remember modules by name, so each entry gets a name of its own. Only
    # the first build of a module that is meant to be imported has the plain one, which its
    # classes need to be pickled.
    name = f"opbuild_{path.parent.name.rpartition('-')[2]}.{path.stem}"
    wants_plain = spec.name == spec.module_name == path.stem and spec.name not in sys.modules
    if wants_plain and _plainly_named.setdefault(spec.name, path) == path:
        name = spec.name
    loader = importlib.machinery.ExtensionFileLoader(name, str(path))
    found = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    found.has_location = True
    module = importlib.util.module_from_spec(found)
    loader.exec_module(module)
    return module
