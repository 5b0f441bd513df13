"""The CUDA kernels of one dtype, behind the functions that the CPU's library exports.

A launch is planned once for its sizes and kept, so a call only passes addresses.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from opbuild.cuda.launch import LATE
from opbuild.errors import InputError
from opbuild.ops.divisor import divisor
from opbuild.ops.gpu import gpu_of
from opbuild.ops.pointers import address
from opbuild.ops.spatial.cuda import norm_plan

Launch = Callable[..., None]

_PLANS = 2048
_ROW_THREADS = 256  # As in pointwise.cuh.
_BODIES = "Activate", "BiasAdd", "Upsample"


class Part(IntEnum):
    """The values of PART in spatial.cu."""

    ROWS = 0
    GROUP_NORM = 1
    TWO_PASSES = 2
    RAGGED_GROUP_NORM = 3
    """For channels that do not come in packs of 16 bytes, which no common model has."""


def instances(part: int, pack: int) -> list[str]:
    """The template instances of a part, for this many elements in 16 bytes."""
    bodies = [(body, count) for body in _BODIES for count in (pack, 1)] + [("Waves", 1)]
    return [_rows_kernel(*each) for each in bodies] if part == Part.ROWS else []


def _rows_kernel(body: str, pack: int) -> str:
    return f"spatial::rows_kernel<spatial::{body}, {pack}>"


def _late(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, LATE)


class Launchers:
    def __init__(self, build: Callable[..., Any], **variant: int) -> None:
        self._build = partial(build, **variant)
        self._parts: dict[Part, Any] = {}
        self._size = variant["ELEMENT_BITS"] // 8
        self._pack = 16 // self._size
        self._planned = lru_cache(_PLANS)(lambda plan, *sizes: plan(self, *sizes))

    def jobs(self) -> list[Callable[[], object]]:
        usual = Part.TWO_PASSES, Part.GROUP_NORM, Part.ROWS
        return [partial(self._part, part) for part in usual if part not in self._parts]

    def _part(self, part: Part) -> Any:
        if part not in self._parts:
            self._parts[part] = self._build(PART=int(part))
        return self._parts[part]

    def group_norm(
        self,
        head: Tensor,
        tail: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        input_bias: Tensor | None,
        shift: Tensor | None,
        out: Tensor,
        *options: Any,
    ) -> bool:
        """False, with nothing done, if a group is wider than a block."""
        stride = 0 if shift is None or shift.shape[0] == 1 else shift.stride(0)
        sizes = out.device, out.shape, head.shape[1], stride
        launches, floats = self._planned(Launchers._plan_group_norm, *sizes, *options)
        sums = out.new_empty(floats, dtype=torch.float32) if floats else None
        pointers = list(map(address, (head, tail, weight, bias, input_bias, shift, out, sums)))
        for launch in launches:
            launch(*pointers)
        return bool(launches)

    def _plan_group_norm(
        self,
        device: torch.device,
        shape: torch.Size,
        head_channels: int,
        shift_stride: int,
        groups: int,
        eps: float,
        silu: bool,
    ) -> tuple[list[Launch], int]:
        images, channels, height, width = shape
        if (pixels := height * width) >= 2**30:
            raise InputError(f"group_norm: an image of {pixels} pixels is too large. Tile it.")
        gpu = gpu_of(device)
        sizes = images, pixels, channels, head_channels, groups, self._size
        cut = norm_plan.plan_norm(*sizes, gpu.multiprocessors, self.max_cluster(device))
        if cut is None:
            return [], 0
        size, slabs = channels // groups, groups // cut.slab_groups
        columns = cut.slab_groups * size // (self._pack if cut.wide else 1)
        norm = {
            **_late("head", "tail", "weight", "bias", "input_bias", "shift", "out", "partial_sums"),
            "shift_stride": shift_stride,
            "pixels": pixels,
            "channels": channels,
            "head_channels": head_channels,
            "slab_groups": cut.slab_groups,
            "chunk_pixels": -(-pixels // cut.chunks),
            "rows": norm_plan.THREADS // columns,
            "group_size": divisor(size),
            "slabs": divisor(slabs),
            "chunks": divisor(cut.chunks),
            "columns": divisor(columns),
            "eps": eps,
            "share": 1 / (pixels * size),
            "silu": silu,
        }
        usual = Part.TWO_PASSES if cut.two_passes else Part.GROUP_NORM
        part = self._part(usual if cut.wide else Part.RAGGED_GROUP_NORM)
        grid = images * slabs * cut.chunks, norm_plan.THREADS
        if not cut.two_passes:
            whole = part.group_norm_kernel.configure(*grid, cluster=cut.chunks, dependent=True)
            return [whole.bind(device, norm)], 0
        passes = part.group_norm_sums, part.group_norm_apply
        launches = [each.configure(*grid, dependent=True).bind(device, norm) for each in passes]
        return launches, 2 * images * groups * cut.chunks

    def max_cluster(self, device: torch.device) -> int:
        """The most blocks that can share one pass."""
        kernel = self._part(Part.GROUP_NORM).group_norm_kernel
        return 8 if kernel.capability(device) >= (9, 0) else 1

    def layer_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> tuple[Tensor | None, Tensor]:
        """`x + residual`, if there is a residual, and the norm of that."""
        total, out = None if residual is None else torch.empty_like(x), torch.empty_like(x)
        launch = self._planned(Launchers._plan_layer_norm, x.device, x.numel(), x.shape[-1], eps)
        launch(*map(address, (x, residual, weight, bias, total, out)))
        return total, out

    def _plan_layer_norm(self, device: torch.device, size: int, width: int, eps: float) -> Launch:
        count, threads, part = size // width, norm_plan.ROW_THREADS, self._part(Part.ROWS)
        lanes = norm_plan.row_lanes(count, width, self._pack)
        kernel = part.any_layer_norm_kernel if lanes is None else part.layer_norm_kernel
        lanes = lanes or threads
        rows = {
            **_late("x", "residual", "weight", "bias", "sum", "out"),
            "count": count,
            "width": width,
            "lane_bits": lanes.bit_length() - 1,
            "eps": eps,
            "share": 1 / width,
        }
        grid = -(-count * lanes // threads), threads
        launch: Launch = kernel.configure(*grid, dependent=True).bind(device, rows)
        return launch

    def activation(self, x: Tensor, out: Tensor, kind: int) -> None:
        launch = self._over_rows("Activate", out, out.shape[-1], LATE, LATE, kind)
        launch(x.data_ptr(), out.data_ptr())

    def bias_add(
        self,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_bias: Tensor | None,
        out: Tensor,
        width: int,
    ) -> None:
        """`out` may be `x`."""
        launch = self._over_rows("BiasAdd", out, width, *[LATE] * 5)
        launch(*map(address, (x, bias, residual, residual_bias, out)))

    def upsample_nearest(self, x: Tensor, out: Tensor) -> None:
        (_, channels, height, width), (_, _, new_height, new_width) = x.shape, out.shape
        sizes = height, width, new_height, new_width, height / new_height, width / new_width
        self._over_rows("Upsample", out, channels, LATE, LATE, *sizes)(x.data_ptr(), out.data_ptr())

    def timestep_embedding(
        self, timesteps: Tensor, out: Tensor, cos_first: bool, shift: float, scale: float
    ) -> None:
        half = out.shape[1] // 2
        waves = LATE, timesteps.stride(0), LATE, cos_first, half - shift, scale
        sizes = out.device, out.numel() // 2, half
        launch = self._planned(Launchers._plan_rows, "Waves", *sizes, waves)
        launch(timesteps.data_ptr(), out.data_ptr())

    def _over_rows(self, body: str, out: Tensor, width: int, *fields: object) -> Launch:
        sizes = out.device, out.numel(), width
        launch: Launch = self._planned(Launchers._plan_rows, body, *sizes, fields)
        return launch

    def _plan_rows(
        self, body: str, device: torch.device, count: int, width: int, fields: tuple[object, ...]
    ) -> Launch:
        pack = self._pack if body in _BODIES and width % self._pack == 0 else 1
        kernel = self._part(Part.ROWS)[_rows_kernel(body, pack)]
        grid = -(-count // (pack * _ROW_THREADS)), _ROW_THREADS
        launch: Launch = kernel.configure(*grid, dependent=True).bind(device, fields, count, width)
        return launch
