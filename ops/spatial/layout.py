"""The memory layouts that the kernels read: dense, and starting at a multiple of 16 bytes."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor

MaybeTensor = TypeVar("MaybeTensor", Tensor, None, Tensor | None)

_LAST = torch.channels_last


def rows(x: MaybeTensor) -> MaybeTensor:
    """`x` in row-major order; itself if it already is."""
    if x is None or (x.is_contiguous() and not x.data_ptr() % 16):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def image(x: MaybeTensor) -> MaybeTensor:
    """`x`, which is `[N, C, H, W]`, over channels-last memory; itself if it already is."""
    if x is None or (x.is_contiguous(memory_format=_LAST) and not x.data_ptr() % 16):
        return x
    return x.clone(memory_format=_LAST)


def new_image(like: Tensor, images: int, channels: int, height: int, width: int) -> Tensor:
    """An empty channels-last image with the dtype and device of `like`."""
    size = (images, channels, height, width)
    return torch.empty(size, dtype=like.dtype, device=like.device, memory_format=_LAST)
