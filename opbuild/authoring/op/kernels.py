"""Where a decorated op's kernel for a device comes from: a plugin, or the op's own sources."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from opbuild.authoring.builder import CUDAOpBuilder, OpBuilder, StrPath, TorchCPUOpBuilder
from opbuild.authoring.exports import describe
from opbuild.errors import BuildError, InputError
from opbuild.ops.signature import Signature
from opbuild.plugin.selection import get_accelerator

Sources = StrPath | Sequence[StrPath] | type[OpBuilder] | Callable[..., Any]

_BASES = {"cpu": TorchCPUOpBuilder, "cuda": CUDAOpBuilder}


class _FromPaths(OpBuilder):
    """A builder for sources that a decorator named."""

    PATHS: ClassVar[Sequence[str]]
    FOLDER: ClassVar[Path]

    def sources(self) -> Sequence[StrPath]:
        return self.PATHS

    def _class_folder(self) -> Path:
        return self.FOLDER

    def _folder_of(self, method: str) -> Path:
        return self.FOLDER


class _FromFunction(OpBuilder):
    """For a kernel that is a Python function, which launches what other builders have built."""

    LIBRARY: ClassVar[SimpleNamespace]

    def bind(self) -> SimpleNamespace:
        return self.LIBRARY


def builder_for(
    name: str, reference: Callable[..., Any], device_type: str, given: Sources
) -> type[OpBuilder]:
    """The builder class for one keyword of the decorator."""
    members = {"NAME": name, "__module__": reference.__module__, "__doc__": reference.__doc__}
    title = re.sub("[_:]", "", f"{name}_{device_type}_builder".title())
    if device_type == "gpu" or not device_type.islower():
        raise InputError(f"{name}: {device_type!r} is no device type. Write cpu=... or cuda=....")
    if isinstance(given, type) and issubclass(given, OpBuilder):
        home = {"__module__": given.__module__}  # Its relative paths may start at that file.
        return given if given.NAME else type(title, (given,), {**members, **home})
    if _is_launcher(given):
        library = SimpleNamespace(**{name.partition("::")[2]: given})
        return type(title, (_FromFunction,), {**members, "LIBRARY": library})
    if device_type not in _BASES:
        raise InputError(
            f"{name}: {device_type}={given!r} is not understood. The options are mutates_args, "
            "strided and autocast; cpu and cuda take sources; another device takes a builder class "
            "or a function."
        )
    paths: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not paths or not all(isinstance(path, str | os.PathLike) and path for path in paths):
        raise InputError(
            f"{name}: {device_type} is {given!r}. Pass a path, a list of paths, a builder class, "
            "or a function that takes the op's arguments and launches the kernel."
        )
    file = reference.__globals__.get("__file__")  # A notebook has none.
    folder = Path(file).absolute().parent if file else Path.cwd()
    places = {"PATHS": [os.fspath(path) for path in paths], "FOLDER": folder}
    return type(title, (_FromPaths, _BASES[device_type]), {**members, **places})


def _is_launcher(given: object) -> bool:
    """A bare CUDA kernel is callable too, and lacks a grid."""
    return callable(given) and not isinstance(given, type) and not _is_cuda_kernel(given)


def _is_cuda_kernel(given: object) -> bool:
    return isinstance(given, getattr(sys.modules.get("opbuild.cuda.kernel"), "Kernel", ()))


@dataclass(frozen=True)
class Kernel:
    """A loaded kernel, and what else its library exports."""

    function: Callable[..., Any]
    library: Any


class Kernels:
    """An op's kernels by device type. Each is chosen once, and built when it is first called."""

    def __init__(
        self, name: str, signature: Signature, builders: Mapping[str, type[OpBuilder]]
    ) -> None:
        self.builders = builders
        self._name = name
        self._signature = signature
        self._exports = list(dict.fromkeys([name.partition("::")[2], signature.function.__name__]))
        self._chosen: dict[str, type[OpBuilder] | None] = {"meta": None}
        self._loaded: dict[str, Kernel] = {}

    def builder(self, device: torch.device) -> type[OpBuilder] | None:
        """Whose kernel serves the device. Asking compiles nothing."""
        if device.type not in self._chosen:
            found = get_accelerator(device).get_op_builder(self._name)
            # A scan also finds the op's own builders, perhaps those of an earlier definition.
            is_own = found and (
                issubclass(found, _FromPaths | _FromFunction) or found in self.builders.values()
            )
            is_plugins = found and not is_own and self._name == found.NAME
            self._chosen[device.type] = found if is_plugins else self.builders.get(device.type)
        return self._chosen[device.type]

    def are_own(self, device: torch.device) -> bool:
        builder = self.builder(device)
        return builder is not None and builder is self.builders.get(device.type)

    def load(self, device: torch.device) -> Kernel:
        if device.type not in self._loaded:
            builder = self.builder(device)
            assert builder is not None
            library = builder().load()
            function = self._export(library, device)
            if fault := self._disagreement(function):
                raise BuildError(f"{self._name}: its {device.type} kernel {fault}")
            self._loaded[device.type] = Kernel(function, library)
        return self._loaded[device.type]

    def _disagreement(self, function: Callable[..., Any]) -> str | None:
        """How a function's parameters differ from the op's, as far as it tells them."""
        if _is_cuda_kernel(function):
            return (
                "is a bare __global__ function, which needs a grid. Give the decorator a Python "
                "function that takes the op's arguments and launches it."
            )
        if (export := describe(function)) is None:
            return None
        ours, theirs = self._signature.names, [parameter.name for parameter in export.parameters]
        if len(theirs) < len(ours) or (theirs != ours and sorted(theirs) == sorted(ours)):
            return f"takes ({', '.join(theirs)}), and the op ({', '.join(ours)}). Make them agree."
        for declared, native in zip(self._signature.parameters, export.parameters, strict=False):
            if native.written and not declared.written:
                return (
                    f"takes {declared.name} as a MutableTensor. Make it a Tensor there, or add "
                    f'"{declared.name}" to mutates_args.'
                )
        return None

    def _export(self, library: Any, device: torch.device) -> Callable[..., Any]:
        for name in self._exports:
            function: Callable[..., Any] | None = getattr(library, name, None)
            if function is not None:
                return function
        others = [name for name in dir(library) if not name.startswith("_")]
        raise BuildError(
            f"{self._name}: its {device.type} kernels export no function {self._exports[0]!r}. "
            f"They export: {', '.join(others) or 'nothing'}.\n"
            f"  Add OPBUILD_EXPORT({self._exports[0]}); after the function."
        )
