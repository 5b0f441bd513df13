"""The spatial op for an accelerator that brings no kernels of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opbuild.authoring.builder import OpBuilder

if TYPE_CHECKING:
    from opbuild.ops.spatial import SpatialInference


class SpatialInferenceBuilder(OpBuilder):
    """The pieces of diffusion models in plain PyTorch. It compiles nothing and runs anywhere."""

    NAME = "spatial_inference"

    def bind(self) -> SpatialInference:
        from opbuild.ops.spatial import SpatialInference
        from opbuild.ops.spatial.native import Kernels

        return SpatialInference("portable", Kernels())
