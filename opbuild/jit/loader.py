"""Opening a built library. Its file name says what it is: see `library_name`."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import re
from pathlib import Path
from typing import Any

from opbuild.errors import BuildError
from opbuild.jit.engine import UnloadableError
from opbuild.jit.spec import BuildSpec

_PLAIN = "plain-library.so"
_TOO_NEW = r"(/[^:]+): version [`']((GLIBCXX|CXXABI|GLIBC|GOMP)_[\d.]+)' not found"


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
            return _import(path)
        import ctypes

        return ctypes.CDLL(str(path))
    except (ImportError, OSError) as error:
        message = str(error.__cause__ or error)
        # Building again only helps when the library is from a newer system than this one.
        kind = UnloadableError if re.search(_TOO_NEW, message) else BuildError
        raise kind(_explain(spec, message)) from error


def _open_with_torch(path: Path, spec: BuildSpec) -> Any:
    from opbuild.jit import namespaces

    torch = importlib.import_module("torch")
    defined, extended = namespaces.declared(path, spec)
    namespaces.require_free(spec, defined, extended)
    module = torch.ops.load_library(str(path)) if path.name == _PLAIN else _import(path)
    namespaces.record(spec, [*defined, *extended])
    return module or (getattr(torch.ops, defined[0]) if len(defined) == 1 else torch.ops)


def _import(path: Path) -> Any:
    # CPython and pybind11 remember modules by name, so each entry gets a name of its own.
    name = f"opbuild_{path.parent.name.rpartition('-')[2]}.{path.stem}"
    loader = importlib.machinery.ExtensionFileLoader(name, str(path))
    found = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    found.has_location = True
    module = importlib.util.module_from_spec(found)
    loader.exec_module(module)
    return module


def _explain(spec: BuildSpec, message: str) -> str:
    if old := re.search(_TOO_NEW, message):
        have = re.findall(rf"\0{old[3]}_([\d.]+)\0".encode(), Path(old[1]).read_bytes())
        newest = max(have, key=lambda v: [int(n) for n in v.split(b".")], default=b"none")
        update = "conda install -c conda-forge libstdcxx, or put the compiler's on LD_LIBRARY_PATH"
        return (
            f"{spec.label} needs {old[2]}, and {old[1]} stops at {old[3]}_{newest.decode()}: the "
            "library is older than the compiler.\n  Build with an older compiler (CXX) or on an "
            "older system" + ("." if old[3] == "GLIBC" else f", or update it: {update}.")
        )
    if "undefined symbol" in message:
        remedy = "Add the source that defines it to sources(), or its library to extra_ldflags()."
    elif "failed to map segment" in message:
        remedy = "The folder may be mounted noexec: set OPBUILD_CACHE_DIR to another."
    elif "is already registered" in message:
        remedy = "pybind11 knows a class once: restart Python, or give it py::module_local()."
    elif "cannot open shared object" in message:
        remedy = (
            "Install that library, or name its folder in LD_LIBRARY_PATH or with -Wl,-rpath,DIR "
            "in extra_ldflags(). If a newer version replaced it, run: opbuild cache clear"
        )
    else:
        remedy = "Correct the code that runs when the library is loaded."
    return f"{spec.label} was built, but cannot be loaded: {message}\n  {remedy}"
