"""The kernel that precedes attention on packed sequences."""

from __future__ import annotations

from pathlib import Path

from opbuild.authoring.nvrtc_builder import NVRTCOpBuilder
from opbuild.ops import op_source


class PackedAttentionBuilder(NVRTCOpBuilder):
    """A part of `AttentionBuilder`."""

    NAME = "packed_attention"

    def sources(self) -> list[Path]:
        return [op_source("attention/packed.cu")]
