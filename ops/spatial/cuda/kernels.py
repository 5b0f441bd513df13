"""Launches the CUDA kernels, and chooses how a group norm is cut into blocks."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from opbuild.ops.spatial.layout import image, new_image, rows
from opbuild.ops.spatial.native import NativeKernels, shift_rows
from opbuild.ops.spatial.reference import Shortcut, join

# As in group_norm.cu.
_THREADS = 256
_HELD = 12
_MAX_SLAB_GROUPS = 128


class NormPlan(NamedTuple):
    wide: bool
    """Whether a thread moves 16 bytes at a time, or one element."""
    slab_groups: int
    chunks: int
    two_passes: bool


@cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@lru_cache(4096)
def plan_norm(
    images: int,
    pixels: int,
    channels: int,
    head_channels: int,
    groups: int,
    element_size: int,
    processors: int,
    max_cluster: int,
) -> NormPlan | None:
    """None when one group is wider than a block."""
    size, pack = channels // groups, 16 // element_size
    wide = math.gcd(channels, head_channels) % pack == 0 and (size >= pack or 2 * size == pack)
    pack = pack if wide else 1
    slabs = [
        count
        for count in range(1, min(groups, _MAX_SLAB_GROUPS) + 1)
        if groups % count == 0 and count * size % pack == 0 and count * size <= pack * _THREADS
    ]
    if not slabs:
        return None

    def cut(least_bytes: int, unit: int) -> tuple[int, int, float]:
        """Groups in a slab, slabs in all, and packs a thread if one block took a whole slab."""
        widths = ((n, n * size * element_size) for n in slabs)
        count = next((n for n, w in widths if w >= least_bytes and w % unit == 0), slabs[-1])
        return count, images * groups // count, pixels / (_THREADS // (count * size // pack))

    count, blocks, packs = cut(64, 1)
    chunks = 1
    while chunks < max_cluster and packs > 3 * chunks and 2 * blocks * chunks <= processors:
        chunks *= 2
    if packs <= chunks * (2 * _HELD if chunks <= 2 else _HELD + 4):
        # Where 4 blocks to a cluster would fill the GPU once, 6 measure a fifth faster.
        return NormPlan(wide, count, 6 if chunks == 4 else chunks, False)
    count, blocks, packs = cut(128, 32)  # From DRAM, only whole sectors are cheap.
    return NormPlan(wide, count, max(1, min(2 * processors // blocks, math.ceil(packs / 4))), True)


class CudaKernels(NativeKernels):
    def group_norm(
        self,
        x: Tensor,
        groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        skip: Tensor | None,
        input_bias: Tensor | None,
        shift: Tensor | None,
        silu: bool,
    ) -> Tensor:
        library = self.libraries[x.dtype]
        images, head_channels, height, width = x.shape
        channels = head_channels if skip is None else head_channels + skip.size(1)
        sizes = (images, height * width, channels, head_channels, groups, x.element_size())
        plan = plan_norm(*sizes, multiprocessors(x.device), library.max_cluster(x))
        if plan is None:
            return super().group_norm(x, groups, weight, bias, eps, skip, input_bias, shift, silu)
        out = new_image(x, images, channels, height, width)
        sums = None
        if plan.two_passes:
            sums = x.new_empty((images, groups, plan.chunks, 2), dtype=torch.float32)
        inputs = (
            image(x),
            image(skip),
            rows(weight),
            rows(bias),
            rows(input_bias),
            shift_rows(shift),
        )
        library.group_norm(*inputs, out, groups, eps, silu, *plan[:3], sums)
        return out

    def timestep_embedding(
        self, timesteps: Tensor, width: int, cos_first: bool, shift: float, scale: float
    ) -> Tensor:
        # Every build holds this kernel, so take one that exists rather than compile another.
        library = self.libraries[next(iter(self.libraries), torch.float32)]
        out = timesteps.new_empty((timesteps.size(0), width))
        library.timestep_embedding(timesteps, out, cos_first, shift, scale)
        return out

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: int,
        padding: tuple[int, int],
        upsample: bool,
        residual: Tensor | None,
        shortcut: Shortcut | None,
    ) -> Tensor:
        # torch adds a convolution's bias in a pass of its own; here one pass adds everything.
        out = self.convolve(image(x), weight, None, stride, padding, upsample)
        shortcut_bias = None
        if shortcut is not None:
            joined, shortcut_bias = image(join(shortcut.x, shortcut.skip)), shortcut.bias
            residual = self.convolve(joined, shortcut.weight, None, 1, (0, 0), False)
        if bias is not None or residual is not None:
            added = rows(bias), image(residual), rows(shortcut_bias)
            self.libraries[x.dtype].bias_add(out, *added, out, out.size(1))
        return out
