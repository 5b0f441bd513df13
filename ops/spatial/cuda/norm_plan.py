"""Chooses how a group norm is cut into blocks."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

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
