"""CUDA kernels that need no toolkit: NVRTC compiles them, and Python launches them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbuild.authoring.builder import OpBuilder, StrPath
from opbuild.errors import BuildError, InputError
from opbuild.jit import engine, flags, targets
from opbuild.jit.cache import Request
from opbuild.jit.nvrtc.compiler import NvrtcCompiler, NvrtcSpec
from opbuild.jit.spec import BuildSpec, Compiler

if TYPE_CHECKING:
    from opbuild.cuda.kernel import Kernel

__all__ = ["NVRTCOpBuilder", "cuda_kernel"]


class NVRTCOpBuilder(OpBuilder):
    """An op whose `sources()` hold device code alone. `load()` gives its kernels by name:

    load().scale[grid, block](x, out, 2.0, n)
    """

    def nvrtc_args(self) -> Sequence[str]:
        return []

    def instances(self, **variant: Any) -> Sequence[str]:
        """Template instances to compile with a variant, such as "scale<float>".

        Any other is compiled when it is first asked for, and is in no bundle.
        """
        return []

    def cuda_archs(self) -> Sequence[str]:
        """The GPU targets: what TORCH_CUDA_ARCH_LIST names, or else the visible GPUs."""
        return targets.default_archs()

    def links_torch(self) -> bool:
        return False

    def compiler(self) -> Compiler:
        return NvrtcCompiler()

    def spec(self, **variant: int | str) -> BuildSpec:
        common = super().spec(**variant)
        for unused in ("cxx_args", "nvcc_args", "extra_ldflags"):
            if self._listed(unused):
                raise BuildError(
                    f"{type(self).__name__} has {unused}(), which NVRTC would never see. "
                    "Return its options from nvrtc_args()."
                )
        if not common.sources:
            raise BuildError(f"{self.name!r} has no sources. Return a .cu file from sources().")
        options, archs = _split_targets(self._flags("nvrtc_args"))
        instances = self.instances(**variant)
        return NvrtcSpec(
            common.name,
            common.sources,
            common.include_paths,
            nvcc_args=options,
            defines=common.defines,
            cuda_archs=archs or _some(self.cuda_archs(), self.name),
            instances=(instances,) if isinstance(instances, str) else tuple(instances),
        )

    def _targets(self, sources: Sequence[Path], nvcc_args: Sequence[str]) -> tuple[str, ...]:
        return ()

    def _spec_to_run(self, **variant: int | str) -> BuildSpec:
        return _for_this_machine(self.spec(**variant), self.bundles())


def cuda_kernel(
    source: str,
    name: str,
    *,
    nvrtc_args: Sequence[str] = (),
    include_paths: Sequence[StrPath] = (),
    cuda_archs: Sequence[str] = (),
) -> Kernel:
    """One `__global__` function of some source text, or an instance such as "scale<float>".

    The same text is compiled once, ever. Launch it as `kernel[grid, block](*arguments)`.
    """
    from opbuild.authoring.source_text import listed, store_text

    for argument, value in (("source", source), ("name", name)):
        if not isinstance(value, str) or not value.strip():
            raise InputError(f"cuda_kernel's {argument} is {value!r}. Pass a string.")
    here = Path.cwd()
    options, archs = _split_targets(flags.anchored(listed("nvrtc_args", nvrtc_args), here))
    folders = tuple(here / folder for folder in listed("include_paths", include_paths))
    spec = NvrtcSpec(
        "cuda_kernel",
        store_text({"source.cu": source}, beside={}),
        folders,
        nvcc_args=options,
        cuda_archs=archs or _some(cuda_archs or targets.default_archs(), name),
        instances=(name,) if "<" in name else (),
    )
    kernel: Kernel = engine.load(_for_this_machine(spec, ()), NvrtcCompiler())[name]
    return engine.pickles_as(kernel, _again, source, name, options, folders, archs or cuda_archs)


def _again(source: str, name: str, options: Any, folders: Any, archs: Any) -> Kernel:
    return cuda_kernel(source, name, nvrtc_args=options, include_paths=folders, cuda_archs=archs)


def _split_targets(options: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """(the options that name no target, the targets that the others name)"""
    naming = targets.target_flags(options)
    return tuple(option for option in options if option not in naming), targets.named_in(options)


def _some(archs: Sequence[str], name: str) -> tuple[str, ...]:
    if parsed := targets.parse_archs(archs):
        return parsed
    raise BuildError(f"{name!r} has no GPU targets. Name one in cuda_archs, such as '8.0'.")


def _for_this_machine(spec: BuildSpec, bundles: Sequence[Path]) -> BuildSpec:
    """Without the targets that no GPU here would use, unless they are all built already.

    Container images list six or more in TORCH_CUDA_ARCH_LIST, and a first call would wait for all.
    """
    if len(spec.cuda_archs) == 1:
        return spec
    used = targets.parse_archs(
        arch
        for gpu in targets.visible_gpus()
        for arch in [arch for arch in spec.cuda_archs if targets.runs_on(arch, gpu)][-1:]
    )
    if not used or engine.find(Request(spec, NvrtcCompiler(), bundles)):
        return spec
    return dataclasses.replace(spec, cuda_archs=used)
