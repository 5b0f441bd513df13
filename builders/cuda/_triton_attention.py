"""The Triton kernels of the CUDA attention op."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbuild.authoring.triton_builder import TritonKernel, TritonOpBuilder
from opbuild.jit import pool
from opbuild.jit.targets import split_arch
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.attention.triton.dispatch import TritonKernels


class TritonAttentionBuilder(TritonOpBuilder):
    """A part of `AttentionBuilder`: a variant for each dtype, head size, kind of mask and tile."""

    NAME = "triton_attention"

    def sources(self) -> list[Path]:
        folder = op_source("attention/triton/kernels")
        return sorted(folder.glob("[a-z]*.py"), key=lambda file: (file.stem != "entries", file))

    def variants_for(self, arch: str) -> Iterable[Mapping[str, int | str]]:
        from opbuild.ops.attention.triton.choice import bundled

        major, minor = split_arch(arch)[0]
        return [variant._asdict() for variant in bundled(major * 10 + minor)]

    def declare(self, **variant: Any) -> TritonKernel:
        from opbuild.ops.attention.triton.variants import Helper, Variant, declare

        return TritonKernel(*declare((Variant if "head" in variant else Helper)(**variant)))

    def bind(self) -> TritonKernels:
        from opbuild.ops.attention.triton.dispatch import TritonKernels

        return TritonKernels(
            lambda gpu, each: self.kernels(arch=f"sm_{gpu}", **each._asdict()), run_all=pool.run_all
        )
