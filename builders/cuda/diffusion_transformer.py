"""The transformer op on NVIDIA GPUs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.builder import OpBuilder
from opbuild.authoring.nvrtc_builder import NVRTCOpBuilder
from opbuild.builders.cuda._hopper_gemm import GroupedGemmBuilder, for_hopper
from opbuild.builders.cuda._modulation import ModulationBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer


class DiffusionTransformerBuilder(NVRTCOpBuilder):
    """Modulated norms and epilogues in CUDA C++, with a variant for each dtype."""

    NAME = "diffusion_transformer"

    def sources(self) -> list[Path]:
        return [op_source("transformer/cuda/transformer.cu")]

    def variants(self) -> list[dict[str, int]]:
        from opbuild.ops.spatial.native import VARIANTS

        return list(VARIANTS.values())

    def parts(self) -> list[OpBuilder]:
        return [ModulationBuilder(), *for_hopper(self, GroupedGemmBuilder())]

    def bind(self) -> DiffusionTransformer:
        from opbuild.ops.transformer import DiffusionTransformer
        from opbuild.ops.transformer.cuda.kernels import CudaKernels

        gemms = GroupedGemmBuilder().kernels, ModulationBuilder().kernels
        return DiffusionTransformer("cuda", CudaKernels(self.kernels, *gemms))
