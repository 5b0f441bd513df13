"""The spatial op on NVIDIA GPUs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.builder import CUDAOpBuilder, OpBuilder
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
        return [_HopperGemmBuilder()] if for_hopper else []

    def bind(self) -> SpatialInference:
        from opbuild.ops.spatial import SpatialInference
        from opbuild.ops.spatial.cuda.kernels import CudaKernels

        return SpatialInference("cuda", CudaKernels(self.kernels, _HopperGemmBuilder().kernels))


class _HopperGemmBuilder(CUDAOpBuilder):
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
