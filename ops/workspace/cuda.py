"""Launches the row copies of copy_cuda.cuh, which append to a cache and split heads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.cuda.launch import LATE
from opbuild.errors import InputError
from opbuild.ops.pointers import address
from opbuild.ops.workspace import captures
from opbuild.ops.workspace.checks import check_fits
from opbuild.ops.workspace.reference import ReferenceKernels

THREADS = 256  # As in copy_cuda.cuh.
PLANS = 1024

_MAX_BLOCKS = 2**20
_MAX_COPIES = 3
_COPY_KERNELS = {
    size: f"opbuild::workspace::copy_rows<{unit}>"
    for size, unit in {16: "uint4", 4: "uint32_t", 2: "uint16_t", 1: "uint8_t"}.items()
}
INSTANCES = list(_COPY_KERNELS.values())

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


def layout(x: Tensor) -> Layout:
    """All that a plan depends on, but for the alignment of the address."""
    return x.shape, x.stride(), x.dtype, x.device


class Rows(NamedTuple):
    """As in rows.h."""

    data: Any
    batch: int
    head: int
    token: int


def rows_of(x: Layout) -> Rows:
    """The rows of a tensor's last four dimensions."""
    shape, strides, dtype, _ = x
    if strides[-1] != 1 and shape[-1] > 1 and shape.numel():
        raise InputError("A tensor's last dimension has gaps. Call .contiguous() on it.")
    return Rows(LATE, *(strides[i] * dtype.itemsize * (shape[i] > 1) for i in (-4, -3, -2)))


def alignment(rows: Sequence[Rows], *sizes: int) -> int:
    """The largest power of two, up to 16, that divides these strides and sizes."""
    return math.gcd(16, *sizes, *(stride for each in rows for stride in each[1:]))


def blocks_for(items: int, per_block: int = THREADS) -> int:
    """Blocks for a grid-stride loop."""
    return min(-(-items // per_block), _MAX_BLOCKS)


def planes(block: Tensor, tokens: int, end: int, counter: Tensor | None) -> tuple[int, int]:
    """The addresses of a cache block's keys and values, once the new tokens are known to fit."""
    shape = block.shape
    if len(shape) != 5 or shape[0] != 2:
        raise InputError("A cache block must be [2, batch, heads, tokens, head size].")
    if counter is None:
        check_fits(end, tokens, shape[3])
    elif counter.numel() != 1 or counter.dtype != torch.int64 or counter.device != block.device:
        raise InputError("The counter must hold one int64, on the cache's device.")
    keys = block.data_ptr()
    return keys, keys + block.stride(0) * block.itemsize


class Copier:
    """Copies `[batch, heads, tokens, size]` tensors, with one launch for up to three."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._planned = lru_cache(PLANS)(self._plan)

    def copy(
        self,
        pairs: tuple[tuple[Layout, Layout], ...],
        addresses: Sequence[int],
        end: int,
        counter: Tensor | None = None,
        appends: bool = False,
    ) -> None:
        """`addresses` has each pair's source and destination. An append's rows end at `end`."""
        launch = self._planned(pairs, math.gcd(16, *addresses), appends)
        launch(*addresses, end, address(counter))

    def _plan(self, pairs: tuple[tuple[Layout, Layout], ...], aligned: int, appends: bool) -> Any:
        device, copies, most = pairs[0][1][3], list[Any](), 0
        for source, target in pairs:
            shape, room, item = source[0], target[0], source[2].itemsize
            if (
                len(shape) != 4
                or shape[0] > room[-4]
                or shape[1] != room[-3]
                or shape[2] != (pairs[0][0][0][2] if appends else room[-2])
                or shape[3] > room[-1]
                or source[2:] != target[2:]
                or source[3] != device
            ):
                raise InputError(
                    "The source must be [batch, heads, tokens, size], and match its destination."
                )
            rows, read, written = (rows_of(source), rows_of(target)), shape[3], room[-1]
            aligned = alignment(rows, aligned, read * item, written * item)
            most = max(most, math.prod(shape[:3]) * written * item)
            copies.append((*rows, *shape[:3], read * item, written * item))
        unit = next(size for size in _COPY_KERNELS if aligned % size == 0)
        tokens, capacity = (shape[2], room[-2]) if appends else (0, 0)
        items = copies + [None] * (_MAX_COPIES - len(copies))
        grid = blocks_for(most // unit), len(copies)
        configured = self._module[_COPY_KERNELS[unit]].configure(grid, THREADS)
        return configured.bind(device, (items, len(copies), (LATE, tokens, capacity, LATE)))


class CudaKernels(ReferenceKernels):
    watch_capture = staticmethod(captures.watch)
    pop_finished_capture = staticmethod(captures.pop_finished)

    def __init__(self, module: Any) -> None:
        self._copier = Copier(module)

    def append(
        self, block: Tensor, key: Tensor, value: Tensor, end: int, counter: Tensor | None
    ) -> None:
        keys, values = planes(block, key.shape[2], end, counter)
        target = layout(block)
        pairs = (layout(key), target), (layout(value), target)
        addresses = key.data_ptr(), keys, value.data_ptr(), values
        self._copier.copy(pairs, addresses, end, counter, appends=True)
