"""The inference op on CUDA."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.nvrtc_builder import NVRTCOpBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.inference import Inference


class InferenceBuilder(NVRTCOpBuilder):
    """The head transform, rotary positions, cache update and int8 weights."""

    NAME = "inference"

    def sources(self) -> list[Path]:
        return [op_source("inference/inference.cu")]

    def instances(self, **variant: int | str) -> list[str]:
        from opbuild.ops.inference.cuda import INSTANCES

        return INSTANCES

    def bind(self) -> Inference:
        from opbuild.ops.inference import Inference
        from opbuild.ops.inference.cuda import CudaKernels

        return Inference("cuda", CudaKernels(self.kernels()))
