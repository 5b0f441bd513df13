"""The spatial op on the CPU."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.builders.cpu._vectors import VectorBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.spatial import SpatialInference


class SpatialInferenceBuilder(VectorBuilder):
    """Norms and element-wise work in C++: a variant for each dtype, with and without AVX2."""

    NAME = "spatial_inference"

    def sources(self) -> list[Path]:
        return [op_source("spatial/cpu/spatial.cpp")]

    def bind(self) -> SpatialInference:
        from opbuild.ops.spatial import SpatialInference
        from opbuild.ops.spatial.native import NativeKernels

        return SpatialInference("cpu", NativeKernels(self._for_this_cpu))
