"""From the dynamic loader's refusal to an error with the remedy."""

from __future__ import annotations

import re
from pathlib import Path

from opbuild.errors import BuildError
from opbuild.jit.engine import UnloadableError
from opbuild.jit.spec import BuildSpec

_TOO_NEW = r"(/[^:]+): version [`']((GLIBCXX|CXXABI|GLIBC|GOMP)_[\d.]+)' not found"


def explained(spec: BuildSpec, message: str) -> BuildError:
    # Building again only helps when the library was linked against what this system lacks.
    foreign = re.search(_TOO_NEW, message) or "cannot open shared object" in message
    kind = UnloadableError if foreign else BuildError
    return kind(_explain(spec, message))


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
            "in extra_ldflags()."
        )
    else:
        remedy = "Correct the code that runs when the library is loaded."
    return f"{spec.label} was built, but cannot be loaded: {message}\n  {remedy}"
