"""Chooses the grouped GEMM's tile, and how its last wave is split, from a model of its time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

ROWS = 128
WIDTHS = (256, 128)
CLUSTER = 2

_STEP_MICROSECONDS = {256: 0.70, 192: 0.55, 128: 0.39}
_FEWEST_STEPS = 4  # In one share of a split k.
_GROUP = 8  # A wave of 66 clusters reads least when it is about square.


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

    @property
    def group(self) -> int:
        """The pairs of rows that sweep across the weights together, and stay in L2 meanwhile."""
        pairs = max(1, self.rows // 2)
        return ceil(pairs / max(1, round(pairs / _GROUP)))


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


def candidates(
    extents: Sequence[Extent], steps: int, processors: int
) -> Iterator[tuple[float, Plan]]:
    """Every sensible plan, with its expected time in microseconds."""
    clusters = processors // CLUSTER
    for width in WIDTHS:
        step = _STEP_MICROSECONDS[width]
        count = sum(tiling(extent, width).pairs_of_tiles for extent in extents)
        waves, cut = divmod(count, clusters)
        yield ceil(count / clusters) * steps * step, Plan(width, count, 0, 1, steps)
        most = min(clusters // cut, steps // _FEWEST_STEPS) if cut else 0
        for split_steps in {ceil(steps / splits) for splits in range(2, most + 1)}:
            splits = ceil(steps / split_steps)
            summing = 4.0 + 0.08 * cut * splits * width / 256
            time = (waves * steps + split_steps) * step + summing
            yield time, Plan(width, count - cut, cut, splits, split_steps)


def plan(extents: Sequence[Extent], steps: int, processors: int) -> Plan:
    return min(candidates(extents, steps, processors))[1]
