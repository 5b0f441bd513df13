"""The check of the video op against its reference."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opbuild.plugin.accelerator import Accelerator
from opbuild.plugin.selection import load_op
from opbuild.testing.comparing import Inputs, expect_close, expect_like_portable, loaded
from opbuild.testing.verdicts import blaming

__all__: list[str] = []


def _convolutions(new: Inputs) -> Iterator[dict[str, Any]]:
    layer = {"x": new(2, 32, 2, 9, 11), "weight": new(24, 32, 3, 3, 3) / 30, "bias": new(24)}
    yield {**layer, "history": new(2, 32, 1, 9, 11), "input_bias": new(32), "gamma": new(32)}
    yield {**layer, "residual": new(2, 24, 2, 9, 11), "next_gamma": new(24)}
    yield {**layer, "weight": new(24, 32, 1, 3, 3) / 17, "upsample": True}
    yield {**layer, "stride": 2, "time_stride": 2}


def video(a: Accelerator) -> str:
    """The layers of video VAEs match the portable op."""
    op, member, source = loaded(a, "video")
    portable = load_op("video", portable=True)
    for new in Inputs.for_each_dtype(a):
        norm = {"x": new(2, 32, 2, 9, 11), "gamma": new(32), "silu": True}
        expect_like_portable((op, portable), "rms_norm", norm, new, member)
        for call in _convolutions(new):
            with blaming(member):
                got = [each for each in op.conv3d(**call) if each is not None]
            wide = {name: new.widened(value, torch.float32) for name, value in call.items()}
            wanted = [each for each in portable.conv3d(**wide) if each is not None]
            slack = 100 if new.dtype == torch.float32 else 1  # For TF32.
            expect_close(got, wanted, new, member, f"conv3d({', '.join(call)})", slack)
    return source
