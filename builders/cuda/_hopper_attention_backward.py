"""The sm_90a kernels of the CUDA attention op's backward."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.nvrtc_builder import NVRTCOpBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.attention.hopper.backward import HopperBackwardKernels

_BUNDLED_HEAD_SIZES = (64, 128)


class HopperAttentionBackwardBuilder(NVRTCOpBuilder):
    """A part of `AttentionBuilder`: one variant for each head size, dtype and set of options."""

    NAME = "hopper_attention_backward"

    def sources(self) -> list[Path]:
        return [op_source("attention/hopper/backward/backward.cu")]

    def cuda_archs(self) -> tuple[str, ...]:
        return ("9.0a",)

    def variants(self) -> Iterable[Mapping[str, int | str]]:
        from opbuild.ops.attention.hopper.backward.rules import tiling_for
        from opbuild.ops.attention.hopper.backward.tiling import Features, variant

        return [
            variant(tiling_for(size), Features(owned=owned, banded=banded))
            for size, owned, banded in product(_BUNDLED_HEAD_SIZES, (False, True), (False, True))
        ]

    def bind(self) -> HopperBackwardKernels:
        from opbuild.ops.attention.hopper.backward import HopperBackwardKernels

        return HopperBackwardKernels(self.kernels)
