"""The transformer op on the CPU."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.builders.cpu._vectors import VectorBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer


class DiffusionTransformerBuilder(VectorBuilder):
    """Modulated norms and epilogues in C++: a variant for each dtype, with and without AVX2."""

    NAME = "diffusion_transformer"

    def sources(self) -> list[Path]:
        return [op_source("transformer/cpu/transformer.cpp")]

    def bind(self) -> DiffusionTransformer:
        from opbuild.ops.transformer import DiffusionTransformer
        from opbuild.ops.transformer.cpu import CpuKernels

        return DiffusionTransformer("cpu", CpuKernels(self._for_this_cpu))
