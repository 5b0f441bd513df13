"""`torch.utils.cpp_extension`, on opbuild's engine. A name that builds nothing is torch's own."""

import importlib
import sys
from typing import TYPE_CHECKING

from opbuild._lazy import lazy_names

if TYPE_CHECKING:
    from opbuild.cpp_extension.extensions import CppExtension as CppExtension
    from opbuild.cpp_extension.extensions import CUDAExtension as CUDAExtension
    from opbuild.cpp_extension.extensions import include_paths as include_paths
    from opbuild.cpp_extension.extensions import library_paths as library_paths
    from opbuild.cpp_extension.loading import load as load
    from opbuild.cpp_extension.loading import load_inline as load_inline
    from opbuild.jit.shipping.setuptools_build import BuildExtension as BuildExtension

    CUDA_HOME: str | None

_NAMES = {
    "BuildExtension": "opbuild.jit.shipping.setuptools_build",
    "CUDAExtension": "opbuild.cpp_extension.extensions",
    "CUDA_HOME": "opbuild.cpp_extension.extensions",
    "CppExtension": "opbuild.cpp_extension.extensions",
    "include_paths": "opbuild.cpp_extension.extensions",
    "is_ninja_available": "opbuild.cpp_extension.extensions",
    "library_paths": "opbuild.cpp_extension.extensions",
    "load": "opbuild.cpp_extension.loading",
    "load_inline": "opbuild.cpp_extension.loading",
    "verify_ninja_availability": "opbuild.cpp_extension.extensions",
}


def _is_left_to_torch() -> bool:
    """The engine drives neither MSVC, Apple's linker, hipcc nor SYCL, and torch does."""
    version = importlib.import_module("torch").version
    return sys.platform != "linux" or bool(version.hip or getattr(version, "xpu", None))


if not TYPE_CHECKING:
    __all__ = sorted(_NAMES)
    _ours, __dir__ = lazy_names(__name__, _NAMES)

    def __getattr__(name):
        # The import system asks for these before it imports them.
        if name.startswith("__") or name in ("extensions", "loading"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name in _NAMES and not _is_left_to_torch():
            return _ours(name)
        return getattr(importlib.import_module("torch.utils.cpp_extension"), name)
