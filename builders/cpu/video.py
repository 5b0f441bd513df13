"""The video op on the CPU."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.builders.cpu._vectors import VectorBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.video import Video


class VideoBuilder(VectorBuilder):
    """The passes around a video VAE's convolutions in C++, with a variant for each dtype."""

    NAME = "video"

    def sources(self) -> list[Path]:
        return [op_source("video/cpu/stage.cpp")]

    def bind(self) -> Video:
        from opbuild.ops.video import Video
        from opbuild.ops.video.staged import StagedKernels

        return Video("cpu", StagedKernels(self._for_this_cpu))
