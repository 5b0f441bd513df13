"""The Triton kernels of the CUDA attention op."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbuild.authoring.triton_builder import TritonKernel, TritonOpBuilder
from opbuild.jit.targets import split_arch
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.attention.triton.dispatch import TritonKernels


class TritonAttentionBuilder(TritonOpBuilder):
    """A part of `AttentionBuilder`: a variant for each dtype, head size, kind of mask and tile."""

    NAME = "triton_attention"

    def sources(self) -> list[Path]:
        return [op_source("attention/triton/kernels.py")]

    def variants_for(self, arch: str) -> Iterable[Mapping[str, int | str]]:
        from opbuild.ops.attention.triton.dispatch import bundled

        major, minor = split_arch(arch)[0]
        variants = bundled(major * 10 + minor)
        dtypes = dict.fromkeys(variant.dtype for variant in variants)
        return [*(v._asdict() for v in variants), *({"combine": dtype} for dtype in dtypes)]

    def declare(self, **variant: Any) -> TritonKernel:
        from opbuild.ops.attention.triton.variants import Variant, declare_attend, declare_combine

        if "combine" in variant:
            return TritonKernel(**declare_combine(variant["combine"]))
        return TritonKernel(**declare_attend(Variant(**variant)))

    def bind(self) -> TritonKernels:
        from opbuild.ops.attention.triton.dispatch import TritonKernels

        return TritonKernels(
            lambda gpu, variant: self.kernels(arch=f"sm_{gpu}", **variant._asdict()),
            lambda gpu, dtype: self.kernels(arch=f"sm_{gpu}", combine=dtype),
        )
