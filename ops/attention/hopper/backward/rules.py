"""Which calls the backward takes, with which tiling, and how it divides their work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from opbuild.ops.attention.hopper.backward.tiling import ROWS, Launch, Tiling, ceil_div, runs
from opbuild.ops.attention.protocol import UNBOUNDED, Backward, Problem, Strides

_BYTES_PER_MICROSECOND = 3.5e6
_KERNEL_MICROSECONDS = 2.0


def tiling_for(width: int) -> Tiling:
    if width > 96:
        return Tiling(width, 2, 208, 72, 24, 64, stages=3, key_stages=1, stagger=True)
    if width > 64:
        return Tiling(width, 2, 200, 80, 32, width, stages=3, key_stages=1, panel=32)
    return Tiling(width, 2, 200, 80, 32, width, slots=3, held=2)


def choose(backward: Backward, multiprocessors: int) -> Launch | None:
    """The launch for a problem, or None for one that these kernels leave to others."""
    if not _supported(backward):
        return None
    problem = backward.problem
    found = options(problem, tiling_for(problem.head_dim), multiprocessors)
    usable = (option for option in found if option[1].owned or not backward.deterministic)
    return min(usable, key=lambda option: option[0])[1]


def options(p: Problem, tiling: Tiling, workers: int) -> Iterator[tuple[float, Launch]]:
    """Each way to divide the work, with an estimate of its microseconds."""
    heads = p.kv_heads * (1 if p.packed else p.batch)
    blocks, head_blocks = ceil_div(p.kv_len, tiling.keys), runs(p, 1, tiling.keys)
    owned = Launch(tiling, True, 1, blocks, p.batch * p.kv_heads)
    yield from _splits(p, owned, workers)
    if blocks == 1:
        return
    shared = Launch(tiling, False, head_blocks, 1, heads * head_blocks)
    left, right = p.band
    if left == UNBOUNDED and right < UNBOUNDED and not p.packed:
        pairs = ceil_div(blocks, 2)
        shared = Launch(tiling, False, pairs, 2, heads * pairs)
    yield from _splits(p, shared, workers)


def _splits(p: Problem, launch: Launch, workers: int) -> Iterator[tuple[float, Launch]]:
    yield _time(p, launch, workers), launch
    if rest := launch.units % workers:
        for parts in range(2, min(ceil_div(p.q_len, ROWS), max(8, workers // rest)) + 1):
            split = replace(launch, split_units=rest, parts=parts)
            yield _time(p, split, workers), split


def _time(p: Problem, launch: Launch, workers: int) -> float:
    """Microseconds for the busiest worker and the passes. Only the order matters."""
    tiling, group = launch.tiling, p.heads // p.kv_heads
    step = tiling.keys * (tiling.width + 16) / 11000
    tiles = _tiles_seen(p, tiling.keys)

    def waves(shares: int, tiles: float) -> float:
        return ceil_div(shares, workers) * launch.unit_blocks * step * (tiles * group + 1.5)

    time = waves(launch.units - launch.split_units, tiles)
    time += waves(launch.split_units * launch.parts, tiles / launch.parts + 0.5)
    moved = 16 * launch.split_units * launch.parts * launch.unit_blocks * tiling.keys
    if not launch.owned:
        moved += 10 * p.heads * (p.packed[0] if p.packed else p.batch * p.q_len)
    return time + moved * tiling.width / _BYTES_PER_MICROSECOND + _KERNEL_MICROSECONDS * bool(moved)


def _tiles_seen(p: Problem, keys: int) -> float:
    """By one block of keys, on average."""
    left, right = p.band
    samples = [(i + 0.5) * p.kv_len / 16 - p.shift for i in range(16)]
    seen = (min(key + keys / 2 + left, p.q_len) - max(key - keys / 2 - right, 0) for key in samples)
    return sum(max(rows, 0) for rows in seen) / 16 / ROWS


def _supported(backward: Backward) -> bool:
    p = backward.problem
    queries, keys = p.packed or (p.q_len, p.kv_len)
    return (
        p.dtype in (torch.float16, torch.bfloat16)
        and p.head_dim % 8 == 0
        and p.head_dim <= 128
        and p.value_dim == p.head_dim
        and (p.mask_dtype is None or _masks_keys_of_key_heads(p))
        and backward.d_mask_strides is None
        and p.aligned
        and 1e-20 < p.scale < 1e20
        and max(queries, keys) < 2**27
        and p.batch * p.heads * (ceil_div(max(p.q_len, p.kv_len), ROWS) + 1) < 2**27
        and _addressable(p.q_strides, queries)
        and _addressable(p.k_strides, keys)
        and _addressable(p.v_strides, keys)
    )


def _masks_keys_of_key_heads(p: Problem) -> bool:
    return p.masks_keys and (p.mask_strides[1] == 0 or p.heads == p.kv_heads)


def _addressable(strides: Strides, rows: int) -> bool:
    """TMA needs adjacent columns, and other steps in multiples of 16 bytes."""
    batch, head, row, column = strides
    steps = batch | head | row
    return column == 1 and steps % 8 == 0 and steps < 2**39 and (row > 0 or rows == 1)
