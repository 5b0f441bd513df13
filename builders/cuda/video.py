"""The video op on NVIDIA GPUs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.builder import OpBuilder
from opbuild.authoring.nvrtc_builder import NVRTCOpBuilder
from opbuild.jit import targets
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.video import Video


class VideoBuilder(NVRTCOpBuilder):
    """The passes around a video VAE's convolutions, with a variant for each dtype."""

    NAME = "video"

    def sources(self) -> list[Path]:
        return [op_source("video/cuda/stage.cu")]

    def variants(self) -> list[dict[str, int]]:
        from opbuild.ops.spatial.native import VARIANTS

        return list(VARIANTS.values())

    def parts(self) -> list[OpBuilder]:
        for_hopper = any(targets.split_arch(arch)[0] == (9, 0) for arch in self.cuda_archs())
        return [_HopperConvolutionBuilder()] if for_hopper else []

    def bind(self) -> Video:
        from opbuild.ops.video import Video
        from opbuild.ops.video.cuda.kernels import CudaKernels

        return Video("cuda", CudaKernels(self.kernels, _HopperConvolutionBuilder().kernels))


class _HopperConvolutionBuilder(NVRTCOpBuilder):
    """Causal convolutions, with a variant for each dtype and tile."""

    NAME = "video_convolution"

    def sources(self) -> list[Path]:
        return [op_source("video/hopper/conv.cu")]

    def cuda_archs(self) -> tuple[str, ...]:
        return ("9.0a",)

    def variants(self) -> list[dict[str, int]]:
        from opbuild.ops.spatial.native import VARIANTS
        from opbuild.ops.video.hopper.tiles import TILES

        return [
            {**dtype, "OUTPUTS": tile.outputs, "SLICES": tile.slices}
            for dtype in VARIANTS.values()
            for tile in TILES
        ]
