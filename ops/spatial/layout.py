"""The shapes of results, and the layouts that kernels read: dense, and aligned to 16 bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from opbuild.ops.library import Call

MaybeTensor = TypeVar("MaybeTensor", Tensor, None, Tensor | None)

# Kernels know an activation by its place here.
ACTIVATIONS = (None, "silu", "gelu", "quick_gelu", "geglu")

_LAST = torch.channels_last


class Shortcut(NamedTuple):
    """A 1x1 convolution of another input, added to the result of `conv2d`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    skip: Tensor | None = None
    """More input channels, after those of `x`."""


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
    return like.new_empty_strided(size, (height * width * channels, 1, width * channels, channels))


def join(x: Tensor, skip: Tensor | None) -> Tensor:
    return x if skip is None else torch.cat((x, skip), 1)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: Any) -> Tensor:
    """torch's convolution, with `(before, after)` padding and a channels-last result."""
    if padding[0] != padding[1]:
        x, padding = F.pad(x, padding * 2), (0, 0)
    return F.conv2d(x, weight, bias, stride, padding[0]).contiguous(memory_format=_LAST)


def normed(call: Call) -> Tensor:
    images, channels, height, width = call.x.shape
    more = 0 if call.skip is None else call.skip.shape[1]
    return new_image(call.x, images, channels + more, height, width)


def new_size(x: Tensor, size: Sequence[int] | None) -> Sequence[int]:
    return (2 * x.shape[2], 2 * x.shape[3]) if size is None else size


def resampled(call: Call) -> Tensor:
    return new_image(call.x, call.x.shape[0], call.x.shape[1], *new_size(call.x, call.size))


def activated(x: Tensor, width: int, activation: str | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], width // 2 if activation == "geglu" else width)


def projected(call: Call) -> Tensor:
    return activated(call.x, call.weight.shape[0], call.activation)


def convolved_size(call: Call) -> tuple[int, int]:
    (_, _, height, width), (_, _, down, across) = call.x.shape, call.weight.shape
    scale, added, stride = 2 if call.upsample else 1, call.padding[0] + call.padding[1], call.stride
    return (height * scale + added - down) // stride + 1, (
        width * scale + added - across
    ) // stride + 1


def convolved(call: Call) -> Tensor:
    return new_image(call.x, call.x.shape[0], call.weight.shape[0], *convolved_size(call))
