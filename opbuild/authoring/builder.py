"""Builders describe a build. The engine in `opbuild.jit` carries it out."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from opbuild.errors import BuildError, InputError, UnsupportedError
from opbuild.jit import engine, flags, targets
from opbuild.jit.native import NativeCompiler, torch_includes
from opbuild.jit.spec import BuildSpec, Compiler

if TYPE_CHECKING:
    from setuptools import Extension

__all__ = ["CUDAOpBuilder", "OpBuilder", "TorchCPUOpBuilder"]

BUNDLE_FOLDER = "opbuild_prebuilt"

StrPath = str | os.PathLike[str]
Variant = Mapping[str, int | str]


class OpBuilder:
    """Describes a native op. Subclass it, set `NAME` and override `sources()`.

    A relative path starts beside the file of the method that returns it, or else of the subclass.
    """

    NAME: ClassVar[str] = ""

    def __init__(self, name: str | None = None) -> None:
        if name:
            self.name = name

    def __getstate__(self) -> dict[str, Any]:
        # So that a model which holds a builder can be copied and pickled.
        return {name: value for name, value in vars(self).items() if name != "_loaded_variants"}

    @property
    def name(self) -> str:
        return self.__dict__.get("name") or self.NAME

    @name.setter
    def name(self, value: str) -> None:
        self.__dict__["name"] = value

    # What to build.

    def sources(self) -> Sequence[StrPath]:
        return []

    def include_paths(self) -> Sequence[StrPath]:
        return []

    def cxx_args(self) -> Sequence[str]:
        return []

    def nvcc_args(self) -> Sequence[str]:
        return []

    def extra_ldflags(self) -> Sequence[str]:
        return []

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether the op can run on this machine. `load()` refuses when it cannot."""
        return True

    def links_torch(self) -> bool:
        """Whether to use torch's headers and libraries. By default, if the sources include any."""
        every_flag = (*self._flags("cxx_args"), *self._flags("nvcc_args"))
        folders = [*map(str, self._paths("include_paths")), *flags.include_dirs(every_flag)]
        return torch_includes.mentions_torch(self._paths("sources"), folders)

    def variants(self) -> Iterable[Variant]:
        """The variants that a bundle holds. Each item of a variant becomes a macro."""
        return [{}] if self.sources() else []

    def parts(self) -> Sequence[OpBuilder]:
        """Other builders that this op loads, so that a bundle holds them too."""
        return []

    def bundles(self) -> Sequence[Path]:
        """Bundles shipped with the op: by default `opbuild_prebuilt` beside the builder's file."""
        folders = dict.fromkeys(start / BUNDLE_FOLDER for start in self._starts("sources"))
        return [folder for folder in folders if folder.is_dir()]

    def compiler(self) -> Compiler:
        return NativeCompiler()

    def spec(self, **variant: int | str) -> BuildSpec:
        """The frozen description of one variant."""
        if not self.name or not isinstance(self.name, str):
            raise InputError(f"{type(self).__name__} has no name. Set NAME to a string on it.")
        for macro in variant:
            if not macro.isidentifier():
                raise InputError(f"{macro!r} cannot name a macro. Rename that item of the variant.")
        sources = self._paths("sources")
        values = {k: str(int(v) if isinstance(v, bool) else v) for k, v in variant.items()}
        nvcc_args = self._flags("nvcc_args")
        return BuildSpec(
            name=self.name,
            sources=sources,
            include_paths=self._paths("include_paths"),
            cxx_args=(*self._own_flags(), *self._flags("cxx_args")),
            nvcc_args=nvcc_args,
            ldflags=(*self._flags("extra_ldflags"), *self._own_flags()),
            defines=tuple(sorted(values.items())),
            cuda_archs=self._targets(sources, nvcc_args),
            links_torch=self.links_torch(),
        )

    # Building and loading.

    def build(self, **variant: int | str) -> Path:
        """Compile without loading, unless a cache has the result. Returns the library's path."""
        if not variant:
            # An op made only of variants or parts has no library of its own: give its first.
            first = next(iter(self.variants()), None)
            if first is None and (parts := self.parts()):
                return parts[0].build()
            variant = dict(first or {})
        return engine.build(self.spec(**variant), self.compiler(), self.bundles())

    def kernels(self, **variant: int | str) -> Any:
        """One variant, loaded. It is built on first use and kept until the next `load()`."""
        loaded = self.__dict__.setdefault("_loaded_variants", {})
        name = tuple(variant.items())
        if name not in loaded:
            spec = self._spec_to_run(**variant)
            loaded[name] = engine.load(spec, self.compiler(), self.bundles())
            if self._is_importable():  # Then a pickle opens wherever its package is installed.
                engine.pickles_as(loaded[name], functools.partial(self.kernels, **variant))
        return loaded[name]

    def bind(self) -> Any:
        """What `load()` returns. Override it to put a Python front before the kernels."""
        return self.kernels()

    def load(self, verbose: bool = False) -> Any:
        """The op, as its sources are now. `verbose` logs what is compiled."""
        if not self.is_compatible():
            raise UnsupportedError(
                f"{self.name!r} cannot run on this machine: {type(self).__name__}.is_compatible() "
                "is False. Call is_compatible(verbose=True), or run `opbuild doctor`, to see why."
            )
        self.__dict__.pop("_loaded_variants", None)
        if verbose:
            from opbuild.jit.progress import verbosely

            with verbosely():
                op = self.bind()
        else:
            op = self.bind()
        # Not imported for the asking: if the op is a front, its base class is loaded already.
        front: Any = getattr(sys.modules.get("opbuild.ops.library"), "Op", ())
        if isinstance(op, front) and "<locals>" not in type(self).__qualname__:
            vars(op)["_builder"] = self
        return op

    def extension(self, package: str) -> Extension:
        """A setuptools extension that puts this op's bundle into `package`, the builder's own."""
        from opbuild.jit.shipping.setuptools_build import BundleExtension

        return BundleExtension(f"{package}.{BUNDLE_FOLDER}", self)

    def _spec_to_run(self, **variant: int | str) -> BuildSpec:
        return self.spec(**variant)

    def _is_importable(self) -> bool:
        cls = type(self)
        found = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None)
        return found is cls and cls.__module__ not in ("__main__", "__mp_main__")

    def _own_flags(self) -> tuple[str, ...]:
        """Flags of this kind of builder, for compiling and for linking."""
        return ()

    def _targets(self, sources: Sequence[Path], nvcc_args: Sequence[str]) -> tuple[str, ...]:
        if any(source.suffix == ".cu" for source in sources):
            return targets.named_in(nvcc_args) or targets.default_archs()
        return ()

    def _folder_of(self, method: str) -> Path:
        function = getattr(self, method)
        while hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        file = getattr(function, "__globals__", {}).get("__file__")
        return Path(file).absolute().parent if file else self._class_folder()

    def _class_folder(self) -> Path:
        file = getattr(sys.modules.get(type(self).__module__), "__file__", None)
        return Path(file).absolute().parent if file else Path.cwd()  # A notebook has no file.

    def _starts(self, method: str) -> list[Path]:
        """Where a relative path may start, in order."""
        return [self._folder_of(method), self._class_folder()]

    def _locate(self, method: str, path: str) -> Path:
        if os.path.isabs(path):
            return Path(path)
        places = [folder / path for folder in self._starts(method)]
        return next((place for place in places if place.exists()), places[0])

    def _listed(self, method: str) -> list[str]:
        get: Callable[[], Any] = getattr(self, method)
        items = get()
        try:
            if isinstance(items, str | bytes):
                raise TypeError
            return [os.fsdecode(item) for item in items or ()]
        except TypeError:
            raise BuildError(
                f"{type(self).__name__}.{method}() returned {items!r}. "
                "Return a list of strings or paths."
            ) from None

    def _paths(self, method: str) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(self._locate(method, p) for p in self._listed(method) if p))

    def _flags(self, method: str) -> tuple[str, ...]:
        return flags.anchored(self._listed(method), self._folder_of(method))


class HasBuilders:
    """An op that was not written as a builder. A scan of its module finds these in its place."""

    @property
    def builders(self) -> Mapping[str, type[OpBuilder]]:
        """By device type."""
        raise NotImplementedError


class TorchCPUOpBuilder(OpBuilder):
    """A C++ op for the host, at -O3 and on torch's OpenMP threads."""

    def _own_flags(self) -> tuple[str, ...]:
        return ("-O3", "-fopenmp")


class CUDAOpBuilder(OpBuilder):
    """A CUDA op. nvcc compiles its .cu sources, and the host compiler the others."""

    def cuda_archs(self) -> Sequence[str]:
        """The GPU targets: what TORCH_CUDA_ARCH_LIST names, or else the visible GPUs."""
        return targets.default_archs()

    def _targets(self, sources: Sequence[Path], nvcc_args: Sequence[str]) -> tuple[str, ...]:
        return targets.named_in(nvcc_args) or targets.parse_archs(self.cuda_archs())
