"""The spatial op on NVIDIA GPUs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.builder import CUDAOpBuilder, OpBuilder
from opbuild.builders.cuda._hopper_gemm import HopperGemmBuilder
from opbuild.jit import targets
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.spatial import SpatialInference


class SpatialInferenceBuilder(CUDAOpBuilder):
    """Norms and element-wise work in CUDA C++, with a variant for each dtype."""

    NAME = "spatial_inference"

    def sources(self) -> list[Path]:
        names = ("group_norm", "layer_norm", "pointwise")
        return [op_source(f"spatial/cuda/{name}.cu") for name in names]

    def variants(self) -> list[dict[str, int]]:
        from opbuild.ops.spatial.native import VARIANTS

        return list(VARIANTS.values())

    def parts(self) -> list[OpBuilder]:
        for_hopper = any(targets.split_arch(arch)[0] == (9, 0) for arch in self.cuda_archs())
        return [HopperGemmBuilder()] if for_hopper else []

    def bind(self) -> SpatialInference:
        from opbuild.ops.spatial import SpatialInference
        from opbuild.ops.spatial.cuda.kernels import CudaKernels

        return SpatialInference("cuda", CudaKernels(self.kernels, HopperGemmBuilder().kernels))
