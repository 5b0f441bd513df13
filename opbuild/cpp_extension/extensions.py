"""Describing extensions to setuptools, and where torch and the toolkit are."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from opbuild import settings
from opbuild.errors import ToolchainError
from opbuild.jit import torch_install
from opbuild.jit.native import toolchain
from opbuild.jit.shipping import torch_spec

if TYPE_CHECKING:
    from setuptools import Extension


class _NoCuda(ToolchainError, OSError):
    """Setup scripts catch torch's OSError to leave their CUDA extension out."""


def _torchs() -> Any:
    return importlib.import_module("torch.utils.cpp_extension")


def _toolkit() -> toolchain.Toolkit:
    if torch_install.cuda_version() is None:
        raise _NoCuda("This torch was built without CUDA. Install a CUDA build of torch.")
    try:
        return toolchain.find_toolkit("A CUDA extension")
    except ToolchainError as error:
        raise _NoCuda(str(error)) from None


def __getattr__(name: str) -> str | None:
    if name != "CUDA_HOME":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return str(_toolkit().nvcc.parent.parent)
    except ToolchainError:
        # Given None, a setup script would quietly leave CUDA out over a toolkit that is only
        # of the wrong version.
        home: str | None = _torchs().CUDA_HOME
        return home


def include_paths(device_type: str = "cpu", torch_include_dirs: bool = True) -> list[str]:
    """The folders of the headers that an extension for this device type needs."""
    if device_type != "cuda":
        return list(_torchs().include_paths(device_type, torch_include_dirs))
    cuda = [str(_toolkit().include_dir), settings.text("CUDA_INC_PATH")]
    cuda += torch_spec.cudnn_folders("include")
    # Naming one of the compiler's own folders again would break its #include_next.
    wanted = [folder for folder in cuda if folder not in ("", "/usr/include")]
    return [*include_paths("cpu", torch_include_dirs), *wanted]


def library_paths(
    device_type: str = "cpu",
    torch_include_dirs: bool = True,
    cross_target_platform: str | None = None,
) -> list[str]:
    """The folders of the libraries that an extension for this device type needs."""
    if device_type != "cuda" or cross_target_platform:
        return list(_torchs().library_paths(device_type, torch_include_dirs, cross_target_platform))
    cuda = [str(_toolkit().library_dir), *torch_spec.cudnn_folders("lib64", "lib")]
    return [*library_paths("cpu", torch_include_dirs), *cuda]


def CppExtension(name: str, sources: list[str], *args: Any, **kwargs: Any) -> Extension:
    """A setuptools extension that includes and links torch."""
    # torch appends to the lists that it is given, which callers share between extensions.
    lists = {key: list(value) for key, value in kwargs.items() if isinstance(value, list)}
    extension: Extension = _torchs().CppExtension(name, sources, *args, **(kwargs | lists))
    return extension


def CUDAExtension(name: str, sources: list[str], *args: Any, **kwargs: Any) -> Extension:
    """A `CppExtension` that also includes and links CUDA, from the toolkit that opbuild finds."""
    device_libraries = kwargs.pop("dlink_libraries", None) or []
    links_device_code = kwargs.pop("dlink", False) or device_libraries
    extension = CppExtension(name, sources, *args, **kwargs)
    extension.include_dirs += include_paths("cuda", torch_include_dirs=False)
    extension.library_dirs += library_paths("cuda", torch_include_dirs=False)
    extension.libraries += ["cudart", "c10_cuda", "torch_cuda"]
    if links_device_code:
        by_tool: Any = torch_spec.by_tool(extension.extra_compile_args)
        step = [f"-L{folder}" for folder in extension.library_dirs]
        step += [f"-l{library}" for library in device_libraries]
        by_tool["nvcc_dlink"] = [*by_tool.get("nvcc_dlink", ()), "-dlink", *step]
        extension.extra_compile_args = by_tool
    return extension


def verify_ninja_availability() -> None:
    """Raise unless opbuild finds ninja, which need not be on PATH."""
    toolchain.find_ninja("An extension")


def is_ninja_available() -> bool:
    """Whether opbuild finds ninja."""
    try:
        verify_ninja_availability()
    except ToolchainError:
        return False
    return True
