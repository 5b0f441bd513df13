"""The sm_90a kernels of the CUDA attention op."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.nvrtc_builder import NVRTCOpBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.attention.hopper import HopperKernels

_BUNDLED_HEAD_SIZES = (40, 64, 72, 80, 128, 160, 512)


class HopperAttentionBuilder(NVRTCOpBuilder):
    """A part of `AttentionBuilder`: one variant for each tiling, dtype and set of features."""

    NAME = "hopper_attention"

    def sources(self) -> list[Path]:
        return [op_source("attention/hopper/attention.cu")]

    def cuda_archs(self) -> tuple[str, ...]:
        return ("9.0a",)

    def variants(self) -> Iterable[Mapping[str, int | str]]:
        from opbuild.ops.attention.hopper.rules import family
        from opbuild.ops.attention.hopper.tiling import DEALT, KEY_MASK, PLAIN

        tilings = dict.fromkeys(t for size in _BUNDLED_HEAD_SIZES for t in family(size))
        cases = product(tilings, (False, True), (PLAIN, DEALT, KEY_MASK))
        return [tiling.variant(bf16, features) for tiling, bf16, features in cases]

    def bind(self) -> HopperKernels:
        from opbuild.ops.attention.hopper import HopperKernels

        return HopperKernels(self.kernels)
