"""Causal convolutions and RMS norms for video VAEs, on channels-last frames."""

from opbuild.ops.video.front import Video

__all__ = ["Video"]
