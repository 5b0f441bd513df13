"""The GEMM kernel for compute capability 9.0, which the spatial op builds as one of its parts."""

from __future__ import annotations

from pathlib import Path

from opbuild.authoring.builder import CUDAOpBuilder
from opbuild.ops import op_source


class HopperGemmBuilder(CUDAOpBuilder):
    """Convolutions and linear layers in fp16 and bf16."""

    NAME = "spatial_gemm"

    def sources(self) -> list[Path]:
        names = ("gemm", "reshape", "tiles_narrow", "tiles_medium", "tiles_large", "tiles_turns")
        return [op_source(f"spatial/hopper/{name}.cu") for name in names]

    def cuda_archs(self) -> tuple[str, ...]:
        return ("9.0a",)

    def variants(self) -> list[dict[str, int]]:
        from opbuild.ops.spatial.native import VARIANTS

        return [variant for variant in VARIANTS.values() if variant["ELEMENT_BITS"] == 16]
