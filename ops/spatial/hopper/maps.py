"""The tensor maps through which the GEMM kernels read, with their addresses left for each call."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from opbuild.cuda.launch import LATE, TensorMap
from opbuild.ops.spatial.hopper.plan import BAND, DEPTH

PACK = 8  # Elements in 16 bytes, which TMA wants between rows.


def stage_map(
    dtype: torch.dtype,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    steps: Sequence[int] | None = None,
) -> TensorMap:
    """For rows of a stage. Innermost first; `strides`, in elements, and `box` leave out k."""
    in_bytes = [stride * dtype.itemsize for stride in strides]
    return TensorMap(
        LATE, dtype, sizes, in_bytes, (DEPTH, *box), steps=steps, swizzle=128, promotion=256
    )


def image_map(
    dtype: torch.dtype, shape: Sequence[int], box: Sequence[int], stride: int = 1
) -> TensorMap:
    """Of a dense channels-last `[N, C, H, W]`, for a box of (images, height, width)."""
    (images, channels, height, width), (deep, down, across) = shape, box
    return stage_map(
        dtype,
        (channels, width, height, images),
        (channels, channels * width, channels * width * height),
        (across * stride, down * stride, deep),
        (1, stride, stride, 1),
    )


def weight_map(dtype: torch.dtype, rows: int, depth: int, box_rows: int) -> TensorMap:
    """Row `e + 2q + 8b` of a band in shared memory is row `e + 2b + 8q` of the weight.

    wgmma gives thread `q` of a quad the columns `e + 2q + 8b`, which so become the outputs `8q`
    to `8q + 7`.
    """
    sizes, strides = (depth, 2, 4, 4, rows // BAND), (depth, 8 * depth, 2 * depth, BAND * depth)
    return stage_map(dtype, sizes, strides, (2, 4, 4, box_rows // BAND))
