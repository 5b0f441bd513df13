"""The kernel for a step's modulation layers, which is a part of the transformer op."""

from __future__ import annotations

from pathlib import Path

from opbuild.authoring.nvrtc_builder import NVRTCOpBuilder
from opbuild.ops import op_source


class ModulationBuilder(NVRTCOpBuilder):
    """Many linear layers of one short input, in fp16 and bf16."""

    NAME = "modulation_gemm"

    def sources(self) -> list[Path]:
        return [op_source("transformer/modulation/modulation.cu")]

    def variants(self) -> list[dict[str, int]]:
        from opbuild.ops.spatial.native import VARIANTS

        return [variant for variant in VARIANTS.values() if variant["ELEMENT_BITS"] == 16]
