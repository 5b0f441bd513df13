"""Chooses how a norm is cut into blocks."""

from __future__ import annotations

import math
from typing import NamedTuple

# As in group_norm.cuh.
THREADS = 256
_HELD = 12
_MAX_SLAB_GROUPS = 128
# As in layer_norm.cuh.
ROW_THREADS = 128
_ROW_HELD = 5

_ENOUGH_THREADS = 32768


class NormPlan(NamedTuple):
    wide: bool
    """Whether a thread moves 16 bytes at a time, or one element."""
    slab_groups: int
    chunks: int
    two_passes: bool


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
        if groups % count == 0 and count * size % pack == 0 and count * size <= pack * THREADS
    ]
    if not slabs:
        return None

    def cut(least_bytes: int, unit: int) -> tuple[int, int, float]:
        """Groups in a slab, slabs in all, and packs a thread if one block took a whole slab."""
        widths = ((n, n * size * element_size) for n in slabs)
        count = next((n for n, w in widths if w >= least_bytes and w % unit == 0), slabs[-1])
        return count, images * groups // count, pixels / (THREADS // (count * size // pack))

    count, blocks, packs = cut(64, 1)
    chunks = 1
    while chunks < max_cluster and packs > 3 * chunks and 2 * blocks * chunks <= processors:
        chunks *= 2
    if packs <= chunks * (2 * _HELD if chunks <= 2 else _HELD + 4):
        # Where 4 blocks to a cluster would fill the GPU once, 6 measure a fifth faster.
        return NormPlan(wide, count, 6 if chunks == 4 else chunks, False)
    count, blocks, packs = cut(128, 32)  # From DRAM, only whole sectors are cheap.
    return NormPlan(wide, count, max(1, min(2 * processors // blocks, math.ceil(packs / 4))), True)


def row_lanes(rows: int, width: int, pack: int) -> int | None:
    """The threads that hold a layer norm's row in registers; None if it is ragged or too wide."""
    if width % pack or width > ROW_THREADS * _ROW_HELD * pack:
        return None
    lanes = 1
    # Few rows are spread thinner, since the time is then one thread's chain of instructions.
    while lanes < ROW_THREADS and (
        lanes * _ROW_HELD * pack < width
        or (rows * lanes < _ENOUGH_THREADS and lanes * pack < width)
    ):
        lanes *= 2
    return lanes
