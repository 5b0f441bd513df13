"""The GEMM kernels for compute capability 9.0, which other ops build as their parts."""

from __future__ import annotations

from pathlib import Path

from opbuild.authoring.builder import OpBuilder
from opbuild.authoring.nvrtc_builder import NVRTCOpBuilder
from opbuild.jit import targets
from opbuild.ops import op_source


def for_hopper(whole: NVRTCOpBuilder, *parts: OpBuilder) -> list[OpBuilder]:
    """These parts if Hopper is among the op's targets, and else none."""
    wanted = any(targets.split_arch(arch)[0] == (9, 0) for arch in whole.cuda_archs())
    return list(parts) if wanted else []


class _HopperBuilder(NVRTCOpBuilder):
    """Kernels in fp16 and bf16, with a variant for each of those and each tiling."""

    def cuda_archs(self) -> tuple[str, ...]:
        return ("9.0a",)

    def tilings(self) -> list[dict[str, int]]:
        return [{}]

    def variants(self) -> list[dict[str, int]]:
        from opbuild.ops.spatial.native import VARIANTS

        dtypes = [variant for variant in VARIANTS.values() if variant["ELEMENT_BITS"] == 16]
        return [tiling | dtype for dtype in dtypes for tiling in self.tilings()]


class HopperGemmBuilder(_HopperBuilder):
    """Convolutions and linear layers."""

    NAME = "spatial_gemm"

    def sources(self) -> list[Path]:
        return [op_source("spatial/hopper/gemm.cu")]

    def tilings(self) -> list[dict[str, int]]:
        from opbuild.ops.spatial.hopper.gemm import macros
        from opbuild.ops.spatial.hopper.plan import BUILDS

        return [macros(*each) for each in BUILDS]


class ReshapeBuilder(_HopperBuilder):
    """The small kernels that come before and after those."""

    NAME = "spatial_reshape"

    def sources(self) -> list[Path]:
        return [op_source("spatial/hopper/reshape.cu")]

    def instances(self, **variant: int) -> list[str]:
        from opbuild.ops.spatial.hopper.reshape import REFITS

        return list(REFITS.values())


class GroupedGemmBuilder(_HopperBuilder):
    """The linear layers of a transformer's block, several to a launch."""

    NAME = "grouped_gemm"

    def sources(self) -> list[Path]:
        return [op_source("transformer/hopper/grouped.cu")]

    def tilings(self) -> list[dict[str, int]]:
        from opbuild.ops.transformer.hopper.plan import WIDTHS

        return [{"TILE_N": width} for width in WIDTHS]
