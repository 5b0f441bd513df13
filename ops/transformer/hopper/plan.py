"""Chooses the grouped GEMM's tile, and how its last wave is split, from a model of its time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

from opbuild.ops.spatial.hopper.plan import DEPTH

ROWS = 128
WIDTHS = (256, 128)
CLUSTER = 2

# Times are in microseconds, as measured on an H200.
_START = 3.3
_STEP = {256: 0.66, 128: 0.345}
# Narrow tiles move half as much again for each product. That is free in a short launch, and costs
# this much a step once the chip reaches its power limit.
_NARROW_FREE_STEPS, _NARROW_STEP_MORE = 200, 0.05
_SUMMING = {256: 7.8, 128: 5.0}
_EPILOGUE_STEPS = 10  # A tile with fewer waits for the epilogue of the one before.
_LIBRARY_START = 2.5
_LIBRARY_FLOPS_A_PROCESSOR = 6.06e6
_BYTES = 3.5e6

_FEWEST_STEPS = 4  # In one share of a split k.
_SQUARE = 8  # A wave of 66 clusters reads least when it is about this many pairs of rows high.
_L2_ELEMENTS = 8 * 2**20  # Of weights that stay in L2 while inputs and results pass through.


class Extent(NamedTuple):
    """The results of the layers that read one input."""

    batch: int
    length: int
    widths: tuple[int, ...]


class Tiling(NamedTuple):
    batch_rows: int
    rows: int
    columns: int

    @property
    def pairs_of_tiles(self) -> int:
        return self.rows // 2 * self.columns + self.rows % 2 * ceil(self.columns / 2)


class Plan(NamedTuple):
    width: int
    whole: int
    """Pairs of tiles that are a job each."""
    cut: int
    """Those after them, whose k is split."""
    splits: int
    split_steps: int


def tiling(extent: Extent, width: int) -> Tiling:
    batch_rows = ceil(extent.length / ROWS)
    columns = sum(ceil(each / width) for each in extent.widths)
    return Tiling(batch_rows, extent.batch * batch_rows, columns)


def group(extent: Extent, width: int, steps: int) -> int:
    """The pairs of rows that sweep across the weights together, and so stay in L2."""
    tiles = tiling(extent, width)
    outputs, pairs = tiles.columns * width, max(1, tiles.rows // 2)
    # One at a time reads each input once, which is best if the weights are cheap to read again.
    if outputs <= 1.5 * _SQUARE * CLUSTER * ROWS or outputs * steps * DEPTH <= _L2_ELEMENTS:
        return 1
    return ceil(pairs / max(1, round(pairs / _SQUARE)))


def candidates(
    extents: Sequence[Extent], steps: int, processors: int
) -> Iterator[tuple[float, Plan]]:
    """Every sensible plan, with its expected time in microseconds."""
    clusters = processors // CLUSTER
    for width in WIDTHS:
        count = sum(tiling(extent, width).pairs_of_tiles for extent in extents)
        waves, cut = divmod(count, clusters)
        whole = max(steps, _EPILOGUE_STEPS)
        yield _time(width, ceil(count / clusters) * whole), Plan(width, count, 0, 1, steps)
        most = min(clusters // cut, steps // _FEWEST_STEPS) if cut else 0
        for split_steps in {ceil(steps / splits) for splits in range(2, most + 1)}:
            time = _time(width, waves * whole + split_steps) + _SUMMING[width]
            yield time, Plan(width, count - cut, cut, ceil(steps / split_steps), split_steps)


def _time(width: int, steps: int) -> float:
    costly = max(0, steps - _NARROW_FREE_STEPS) if width < max(WIDTHS) else 0
    return _START + steps * _STEP[width] + costly * _NARROW_STEP_MORE


def library_time(extents: Sequence[Extent], steps: int, passed: int, processors: int) -> float:
    """What cuBLAS takes, one layer at a time, and then a pass that moves `passed` bytes."""
    time, depth = _LIBRARY_START + passed / _BYTES if passed else 0.0, steps * DEPTH
    for batch, length, widths in extents:
        rows = batch * length
        for width in widths:
            multiplying = 2 * rows * width * depth / (_LIBRARY_FLOPS_A_PROCESSOR * processors)
            moving = 2 * (rows * width + (rows + width) * depth) / _BYTES
            time += _LIBRARY_START + max(multiplying, moving)
    return time


def plan(extents: Sequence[Extent], steps: int, passed: int, processors: int) -> Plan | None:
    """None where cuBLAS wins, which has smaller tiles for layers that do not fill the GPU."""
    time, chosen = min(candidates(extents, steps, processors))
    return chosen if time < library_time(extents, steps, passed, processors) else None
