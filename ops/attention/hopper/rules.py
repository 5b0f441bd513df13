"""Which calls the kernel takes, with which tiling, and how it divides their work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch

from opbuild.ops.attention.hopper.tensor_maps import addressable
from opbuild.ops.attention.hopper.tiling import Features, Launch, Tiling
from opbuild.ops.attention.protocol import UNBOUNDED, Problem
from opbuild.ops.divisor import ceil_div

# Decoding is Triton's, whose tiles hold a whole group of heads; ours would be nearly empty.
_FEWEST_QUERIES = 16

_OPTIONS = {"lower_right", "window", "softcap", "sinks", "dropout", "lse", "packed"}

# The time of a step, by the number of warpgroups in it: the first few hide each other's latency.
_STEP = {1: 1.8, 2: 2.25, 3: 3.0, 4: 3.8}


def takes(head_dim: int, dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16) and head_dim % 8 == 0 and 0 < head_dim <= 512


@cache
def family(head_dim: int) -> tuple[Tiling, ...]:
    """The tilings of a head size, first the one with the most warpgroups that registers allow.

    The others serve problems too small to fill the GPU with it. They are few, as each is a build.
    """
    width, steps = head_dim, ceil_div(head_dim, 16)
    if width > 256:
        half = 64 * ceil_div(width, 128)
        return (Tiling(half, 64, 2, query_stages=1, held_steps=8, paired=True),)
    if width > 160:
        return (Tiling(width, 64, 2, query_stages=1, held_steps=8),)
    if width > 128:
        return (
            Tiling(width, 80, 2, held_steps=steps, panel=32),
            Tiling(width, 64, 1, 4, query_stages=1, held_steps=steps, panel=32, overlap=True),
        )
    if width > 80:
        return (
            Tiling(width, 64, 3, 4, held_steps=4, joint=True, multicast=True),
            Tiling(width, 128, 2, held_steps=steps),
        )
    if width > 64:
        return (
            Tiling(width, 64, 4, 3) if width == 72 else Tiling(width, 80, 3, 3, joint=True),
            Tiling(width, 80, 2, 4, held_steps=steps, overlap=True, joint=True),
        )
    if width > 40:
        return (
            Tiling(width, 64, 4, 4, joint=True, multicast=True),
            Tiling(width, 80, 3, 4, query_stages=3, held_steps=steps, joint=True),
            Tiling(width, 128, 2, 4, held_steps=steps, overlap=True, joint=True),
            Tiling(width, 80, 1, 4, overlap=True),
        )
    return (Tiling(width, 80, 4, 4, joint=True, multicast=True),)


def choose(problem: Problem, multiprocessors: int) -> Launch | None:
    """The launch for a problem, or None for one that these kernels leave to others."""
    if problem.q_len < _FEWEST_QUERIES or not _supported(problem):
        return None
    return min(options(problem, multiprocessors), key=lambda option: option[0])[1]


def features(problem: Problem, launch: Launch) -> Features:
    key_mask, packed = problem.masks_keys, problem.packed is not None
    dealt = key_mask or packed or launch.draws or problem.band[0] < UNBOUNDED
    return Features(dealt, key_mask, packed, problem.softcap is not None, problem.dropout > 0)


def is_banded(problem: Problem) -> bool:
    return problem.band != (UNBOUNDED, UNBOUNDED)


def tile_count(p: Problem, rows: int) -> int:
    """Of packed sequences, the most that there can be."""
    if p.packed:
        return p.heads * ((p.packed[0] + p.batch * (rows - 1)) // rows)
    return p.batch * p.heads * ceil_div(p.q_len, rows)


def options(p: Problem, multiprocessors: int) -> Iterator[tuple[float, Launch]]:
    """Every launch worth considering, each after its estimated time."""
    for tiling in family(p.head_dim):
        workers = multiprocessors // tiling.cluster
        tiles, blocks = tile_count(p, tiling.rows), ceil_div(p.kv_len, tiling.keys)
        if p.packed:
            yield _packed(p, p.packed, tiling, workers)
        elif is_banded(p) and blocks > 1:
            yield from _banded(p, tiling, tiles, workers)
            if tiles < workers:
                yield from _splits(tiling, tiles, blocks, workers)
        elif any(p.mask_strides[:2]) and tiles > 2 * workers and blocks >= 4:
            # Only the GPU knows how much of each row is padding.
            yield _drawn(tiling, tiles, blocks, blocks, workers)
        else:
            yield from _even(tiling, tiles, blocks, workers)
            if tiling.multicast and blocks >= 4:
                # Half the reads of L2 save power, which is what limits a long call.
                tiles = tile_count(p, 2 * tiling.rows)
                for time, launch in _even(tiling, tiles, blocks, workers // 2):
                    yield 0.98 * time + 0.5, replace(launch, twins=True)


def _even(tiling: Tiling, tiles: int, blocks: int, workers: int) -> Iterator[tuple[float, Launch]]:
    waves = ceil_div(tiles, workers)
    # With a single block, a worker takes adjacent tiles, which can share their keys.
    whole = Launch(tiling, min(workers, tiles), tiles if blocks == 1 else 0)
    yield _time(tiling, waves, waves * blocks), whole
    yield from _splits(tiling, tiles, blocks, workers)


def _blocks_in_band(p: Problem, tiling: Tiling) -> tuple[float, int]:
    """The mean and the most that a tile visits, from a few evenly spaced tiles."""
    (left, right), last = p.band, ceil_div(p.q_len, tiling.rows) - 1
    counts = []
    for index in {round(last * step / 5) for step in range(6)}:
        position = index * tiling.rows + p.shift
        end = ceil_div(min(p.kv_len, position + tiling.rows + right), tiling.keys)
        counts.append(max(1, end - max(0, position - left) // tiling.keys))
    return sum(counts) / len(counts), max(counts)


def _banded(p: Problem, tiling: Tiling, tiles: int, workers: int) -> Iterator[tuple[float, Launch]]:
    mean, most = _blocks_in_band(p, tiling)
    if tiles <= workers:
        yield _time(tiling, 1, most), Launch(tiling, tiles, 0)
        return
    yield _drawn(tiling, tiles, mean, most, workers)
    if p.band[0] == UNBOUNDED and not p.masks_keys:
        pairs = ceil_div(tiles, 2)  # Each of a long tile and a short one.
        tasks = 2 * ceil_div(pairs, workers)
        yield _time(tiling, tasks, tasks * mean), Launch(tiling, min(workers, pairs), 0)


def _drawn(
    tiling: Tiling, tiles: float, mean: float, most: int, workers: int
) -> tuple[float, Launch]:
    tasks = max(1, tiles / workers + 0.4)
    time = _time(tiling, tasks, max(most, tasks * mean)) + 2
    return time, Launch(tiling, workers, 0, draws=True)


def _packed(
    p: Problem, totals: tuple[int, int], tiling: Tiling, workers: int
) -> tuple[float, Launch]:
    # The work is mostly in the longer sequences, so a typical one is longer than the mean.
    q_len, kv_len = (
        ceil_div(total + p.batch * min(total, longest), 2 * p.batch)
        for total, longest in zip(totals, (p.q_len, p.kv_len), strict=True)
    )
    mean, most = _blocks_in_band(replace(p, q_len=q_len, kv_len=kv_len), tiling)
    tiles = p.heads * max(totals[0] / tiling.rows + p.batch / 2, p.batch)
    return _drawn(tiling, tiles, mean, most, min(workers, tile_count(p, tiling.rows)))


def _splits(
    tiling: Tiling, tiles: int, blocks: int, workers: int
) -> Iterator[tuple[float, Launch]]:
    if blocks < 4:
        return
    counts = [workers]
    if tiles < workers:
        # An equal number of workers for each tile; or all that can have two blocks.
        counts = [tiles * min(workers // tiles, blocks // 2), min(workers, tiles * blocks // 2)]
    for used in counts:
        tasks = ceil_div(tiles, used) + (tiles % used > 0 and used % tiles > 0)
        folds = max(1, ceil_div(used, tiles) - 1)
        # Sharing one full wave besides the remainder leaves each tile at most two parts.
        launch = Launch(tiling, used, min(tiles, used + tiles % used), splits_keys=True)
        yield _time(tiling, tasks, ceil_div(tiles * blocks, used), folds), launch


def _time(tiling: Tiling, tasks: float, blocks: float, folds: int = 0) -> float:
    """Microseconds for the busiest worker, fitted to measurements. Only the order matters."""
    per_key = _STEP[tiling.groups] * (tiling.width + 64) / 32400
    per_task = 0.26 + 0.0031 * tiling.groups * tiling.keys
    joining = 1.3 + 72 * per_key * folds if folds else 0
    return per_key * tiling.keys * blocks + per_task * tasks + joining


def _supported(p: Problem) -> bool:
    q_len, kv_len = p.packed or (p.q_len, p.kv_len)
    return (
        takes(p.head_dim, p.dtype)
        and p.value_dim == p.head_dim
        and p.options <= _OPTIONS
        and (p.mask_dtype is None or (p.masks_keys and _table_fits(p)))
        and p.aligned
        and 1e-20 < p.scale < 1e20
        and 1e-10 < (p.softcap or 1) < 1e10
        and p.heads * (q_len + p.batch if p.packed else q_len * p.batch) < 2**30
        and max(q_len, kv_len) < 2**27
        and addressable(p.q_strides, q_len)
        and addressable(p.k_strides, kv_len)
        and addressable(p.v_strides, kv_len)
        and addressable(p.out_strides, q_len)
    )


def _table_fits(p: Problem) -> bool:
    """key_mask.cuh numbers blocks in 15 bits, and the words of all tables in 31."""
    batch, heads = mask_rows(p)
    return p.kv_len < 2**21 and batch * heads * (p.kv_len + 256) < 2**30


def mask_rows(p: Problem) -> tuple[int, int]:
    """For how many sequences, and heads, a mask over keys differs."""
    return p.batch if p.mask_strides[0] else 1, p.heads if p.mask_strides[1] else 1
