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
_DEFINES_NAMESPACE = rb"(?m)^\s*(?:STABLE_)?TORCH_LIBRARY\s*\(\s*(\w+)"
_TOO_NEW = r"(/[^:]+): version [`']((GLIBCXX|CXXABI|GLIBC|GOMP)_[\d.]+)' not found"
_registers_ops: dict[str, str] = {}


def library_name(binary: bytes) -> str:
    """MODULE.so for a library that defines a Python module, else a fixed name."""
    match = re.search(rb"\0PyInit_(\w+)\0", binary)
    return f"{match[1].decode()}.so" if match else _PLAIN


def open_library(path: Path, spec: BuildSpec) -> Any:
    """A Python module; or `torch.ops.NAMESPACE`; or, for a plain C library, a ctypes handle."""
    if spec.links_torch or "-fopenmp" in spec.ldflags:
        # Torch brings libtorch and libgomp, and sharing its libgomp shares its threads.
        torch = importlib.import_module("torch")
    namespaces = _claim_namespaces(path, spec) if spec.links_torch else []
    try:
        if path.name != _PLAIN:
            return _import(path)
        if spec.links_torch:
            torch.ops.load_library(str(path))
            return getattr(torch.ops, namespaces[0]) if len(namespaces) == 1 else torch.ops
        import ctypes

        return ctypes.CDLL(str(path))
    except (ImportError, OSError) as error:
        for namespace in namespaces:
            del _registers_ops[namespace]
        message = str(error.__cause__ or error)
        # Building again only helps when the library is from a newer system than this one.
        kind = UnloadableError if re.search(_TOO_NEW, message) else BuildError
        raise kind(_explain(spec, message)) from error


def _import(path: Path) -> Any:
    # CPython and pybind11 remember modules by name, so each entry gets a name of its own.
    name = f"opbuild_{path.parent.name.rpartition('-')[2]}.{path.stem}"
    loader = importlib.machinery.ExtensionFileLoader(name, str(path))
    found = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    module = importlib.util.module_from_spec(found)
    loader.exec_module(module)
    return module


def _claim_namespaces(path: Path, spec: BuildSpec) -> list[str]:
    """Torch aborts the process when a second library defines a namespace, so refuse first."""
    words = [
        w for source in spec.sources for w in re.findall(_DEFINES_NAMESPACE, source.read_bytes())
    ]
    macros = {"TORCH_EXTENSION_NAME": spec.module_name or spec.identifier, **dict(spec.defines)}
    namespaces = sorted({macros.get(word.decode(), word.decode()) for word in words})
    for namespace in namespaces:
        if namespace in _registers_ops:
            raise BuildError(
                f"{spec.label} defines torch.ops.{namespace}, which another build "
                f"({_registers_ops[namespace]}) has defined in this process. Torch cannot unload "
                "a library: restart Python to use the new build, or rename the namespace."
            )
    _registers_ops.update(dict.fromkeys(namespaces, path.parent.name))
    return namespaces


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
    else:
        remedy = "Install the library that it names, or add its folder to LD_LIBRARY_PATH."
    return f"{spec.label} was built, but cannot be loaded: {message}\n  {remedy}"
