"""The shapes of results, and the layouts that kernels read."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from opbuild.ops.library import Call
from opbuild.ops.spatial.layout import MaybeTensor

Convolved = tuple[Tensor | None, Tensor | None, Tensor | None]
"""The result, its norm, and the next call's history."""

LAST = torch.channels_last_3d
PACK_BYTES = 16


def strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Those of a channels-last `[B, C, T, H, W]`."""
    _, channels, frames, height, width = shape
    line = width * channels
    return frames * height * line, 1, height * line, line, channels


def new_video(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty_strided(shape, strides(shape))


def copied(x: Tensor) -> Tensor:
    return new_video(x, x.shape).copy_(x)


def dense(x: MaybeTensor) -> MaybeTensor:
    """`x` over aligned channels-last memory; itself if it already is."""
    if x is None or (x.is_contiguous(memory_format=LAST) and not x.data_ptr() % PACK_BYTES):
        return x
    return copied(x)


def pixels(x: Tensor) -> Tensor:
    """`x` with each pixel's channels together and aligned, however the pixels lie."""
    batch, channel, frame, line, pixel = x.stride()
    offsets = x.data_ptr() | (batch | frame | line | pixel) * x.itemsize
    return x if channel == 1 and not offsets % PACK_BYTES else copied(x)


def past(call: Call) -> int:
    return 0 if call.history is None else int(call.history.shape[2])


def reach(call: Call) -> int:
    """How many frames before `x` the first window covers."""
    return int(call.weight.shape[2] - call.time_stride)


def padding(call: Call) -> tuple[int, int]:
    """The zeros before and after each line and column."""
    total = call.weight.shape[3] - call.stride
    return total // 2, total - total // 2


def out_shape(call: Call) -> tuple[int, int, int, int, int]:
    batch, _, frames, height, width = call.x.shape
    scale = 2 if call.upsample else 1
    size = height * scale // call.stride, width * scale // call.stride
    return batch, call.weight.shape[0], frames // call.time_stride, *size


def new_history(call: Call) -> Tensor | None:
    batch, channels, frames, height, width = call.x.shape
    kept = min(reach(call), past(call) + frames)
    return new_video(call.x, (batch, channels, kept, height, width)) if kept else None


def normed(call: Call) -> Tensor:
    return new_video(call.x, call.x.shape)


def convolved(call: Call) -> Convolved:
    shape = out_shape(call)
    return (
        None if call.only_normed else new_video(call.x, shape),
        None if call.next_gamma is None else new_video(call.x, shape),
        new_history(call),
    )
