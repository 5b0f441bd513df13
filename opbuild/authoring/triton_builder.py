"""The builder for ops that are written in Triton."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from opbuild import settings
from opbuild.authoring.builder import OpBuilder, Variant
from opbuild.errors import BuildError, InputError
from opbuild.jit import targets
from opbuild.jit.spec import BuildSpec, Compiler
from opbuild.jit.triton.compiler import TritonCompiler, TritonKernel, TritonSpec, require_triton

__all__ = ["TritonKernel", "TritonOpBuilder"]


class TritonOpBuilder(OpBuilder):
    """An op whose `sources()` are Python files of Triton kernels.

    With nothing more, `load()` returns the first source as a module, and Triton compiles each
    kernel at its first call. Override `declare` too, and `kernels(**variant)` gives a kernel that
    is compiled ahead of time: it travels in bundles, and launches without Triton.
    """

    def declare(self, **variant: Any) -> TritonKernel:
        """How to compile one variant."""
        raise BuildError(
            f"{type(self).__name__} declares no kernel to compile ahead of time. Override "
            "declare(**variant), or call the kernels of the module that load() returns."
        )

    def variants_for(self, arch: str) -> Iterable[Variant]:
        """The variants that a bundle holds for a GPU architecture, such as "8.0" or "9.0a"."""
        return [{}] if type(self).declare is not TritonOpBuilder.declare else []

    def cuda_archs(self) -> Sequence[str]:
        """The GPU targets: what TORCH_CUDA_ARCH_LIST names, or else the visible GPUs."""
        return targets.default_archs()

    def variants(self) -> Iterable[Variant]:
        """Those of `variants_for`, for each target, which becomes the variant's item `arch`."""
        if type(self).declare is TritonOpBuilder.declare:
            return []
        archs = dict.fromkeys(map(_as_triton_builds, targets.parse_archs(self.cuda_archs())))
        return [{"arch": arch, **each} for arch in archs for each in self.variants_for(arch)]

    def links_torch(self) -> bool:
        return False

    def compiler(self) -> Compiler:
        return TritonCompiler()

    def spec(self, **variant: int | str) -> BuildSpec:
        """A variant without the item `arch` is for the current GPU, or else the only target."""
        arch = _as_triton_builds(str(variant.pop("arch", "")) or self._default_arch())
        common = super().spec(**variant)
        kernel = self.declare(**variant)
        fields = [field.name for field in dataclasses.fields(kernel)]
        try:
            text = json.dumps({f: getattr(kernel, f) for f in fields}, sort_keys=True, default=dict)
        except (TypeError, ValueError):
            raise InputError(
                f"{common.label} declares {kernel}. Use only numbers and strings in it."
            ) from None
        return TritonSpec(
            common.name, self._sources(), defines=common.defines, cuda_archs=(arch,), kernel=text
        )

    def build(self, **variant: int | str) -> Path:
        """Compile a declared variant. An op that declares none has only its source to give."""
        if variant or next(iter(self.variants()), None) is not None:
            return super().build(**variant)
        return self._sources()[0]

    def bind(self) -> Any:
        """The first source, as a module."""
        from opbuild.jit.triton.source_import import import_sources

        sources = self._sources()
        require_triton(repr(self.name))
        _share_cache()
        return import_sources(sources)

    def _sources(self) -> tuple[Path, ...]:
        sources = self._paths("sources")
        for source in sources:
            if source.suffix != ".py" or "." in source.stem or not source.is_file():
                raise BuildError(
                    f"{self.name!r} names {source}, which is not a Python module's file.\n"
                    "  Check sources(): a relative path starts at the folder of the builder's file."
                )
        if not sources:
            raise BuildError(f"{self.name!r} has no sources. Return a .py file from sources().")
        return sources

    def _default_arch(self) -> str:
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            return "{}.{}".format(*torch.cuda.get_device_capability())
        archs = [f"{major}.{minor}" for major, minor in targets.visible_gpus()]
        first, *others = {*map(_as_triton_builds, targets.parse_archs(archs or self.cuda_archs()))}
        if others:
            raise InputError(
                f"{self.name!r} has several targets, {sorted([first, *others])}, and a Triton "
                f"kernel is compiled for one. Name it in the variant, as in arch={first!r}."
            )
        return first


def _as_triton_builds(arch: str) -> str:
    """Triton writes no PTX for later GPUs, and from Hopper on it uses the "a" instructions."""
    (major, minor), _, _ = targets.split_arch(arch)
    return f"{major}.{minor}{'a' * (major >= 9)}"


def _share_cache() -> None:
    """Put Triton's own cache under ours, unless the user has placed it or ours is read-only."""
    from opbuild.jit.cache import store

    if "TRITON_CACHE_DIR" in os.environ or "TRITON_HOME" in os.environ:
        return
    root = settings.cache_dir()
    if not root.exists() or os.access(root, os.W_OK):
        store.prepare(root)
        os.environ["TRITON_CACHE_DIR"] = str(root / "triton")
