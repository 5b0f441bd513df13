"""The spatial op on NVIDIA GPUs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.builder import OpBuilder
from opbuild.authoring.nvrtc_builder import NVRTCOpBuilder
from opbuild.builders.cuda._hopper_gemm import HopperGemmBuilder, ReshapeBuilder, for_hopper
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.spatial import SpatialInference


class SpatialInferenceBuilder(NVRTCOpBuilder):
    """Norms and element-wise work in CUDA C++, with a variant for each dtype and part."""

    NAME = "spatial_inference"

    def sources(self) -> list[Path]:
        return [op_source("spatial/cuda/spatial.cu")]

    def variants(self) -> list[dict[str, int]]:
        from opbuild.ops.spatial.cuda.launchers import Part
        from opbuild.ops.spatial.native import VARIANTS

        return [{**dtype, "PART": int(part)} for dtype in VARIANTS.values() for part in Part]

    def instances(self, **variant: int | str) -> list[str]:
        from opbuild.ops.spatial.cuda.launchers import instances

        return instances(int(variant["PART"]), 128 // int(variant["ELEMENT_BITS"]))

    def parts(self) -> list[OpBuilder]:
        return for_hopper(self, HopperGemmBuilder(), ReshapeBuilder())

    def bind(self) -> SpatialInference:
        from opbuild.ops.spatial import SpatialInference
        from opbuild.ops.spatial.cuda.kernels import CudaKernels

        gemms = HopperGemmBuilder().kernels, ReshapeBuilder().kernels
        return SpatialInference("cuda", CudaKernels(self.kernels, *gemms))
