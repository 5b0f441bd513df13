"""The inference op on CUDA."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.builder import CUDAOpBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.inference import Inference


class InferenceBuilder(CUDAOpBuilder):
    """The head transform, rotary positions, cache update and int8 weights."""

    NAME = "inference"

    def sources(self) -> list[Path]:
        return [op_source("inference/inference.cu")]

    def bind(self) -> Inference:
        from opbuild.ops.inference import Inference

        return Inference("cuda", self.kernels())
