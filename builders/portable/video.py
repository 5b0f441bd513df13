"""The video op for an accelerator that brings no kernels of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opbuild.authoring.builder import OpBuilder

if TYPE_CHECKING:
    from opbuild.ops.video import Video


class VideoBuilder(OpBuilder):
    """The layers of video VAEs in plain PyTorch. It compiles nothing and runs anywhere."""

    NAME = "video"

    def bind(self) -> Video:
        from opbuild.ops.video import Video
        from opbuild.ops.video.staged import Kernels

        return Video("portable", Kernels())
