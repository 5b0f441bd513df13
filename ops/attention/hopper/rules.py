"""Which calls the kernel takes, with which tiling, and how it divides their work."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import torch

from opbuild.ops.attention.hopper.tiling import Launch, Tiling, ceil_div
from opbuild.ops.attention.protocol import Problem, Strides

# Decoding is Triton's, whose tiles hold a whole group of heads; ours would be nearly empty.
_FEWEST_QUERIES = 16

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
            Tiling(width, 64, 3, 4, held_steps=4, joint=True),
            Tiling(width, 128, 2, held_steps=steps),
        )
    if width > 64:
        return (
            Tiling(width, 64, 4, 3) if width == 72 else Tiling(width, 80, 3, 3, joint=True),
            Tiling(width, 80, 2, 4, held_steps=steps, overlap=True, joint=True),
        )
    if width > 40:
        return (
            Tiling(width, 64, 4, 4, joint=True),
            Tiling(width, 80, 3, 4, query_stages=3, held_steps=steps, joint=True),
            Tiling(width, 128, 2, 4, held_steps=steps, overlap=True, joint=True),
            Tiling(width, 80, 1, 4, overlap=True),
        )
    return (Tiling(width, 80, 4, 4, joint=True),)


def choose(problem: Problem, multiprocessors: int) -> Launch | None:
    """The launch for a problem, or None for one that these kernels leave to others."""
    if problem.q_len < _FEWEST_QUERIES or not _supported(problem):
        return None
    return fastest(problem, multiprocessors)


def fastest(problem: Problem, multiprocessors: int) -> Launch:
    return min(options(problem, multiprocessors), key=lambda option: option[0])[1]


def options(problem: Problem, multiprocessors: int) -> Iterator[tuple[float, Launch]]:
    """Every launch worth considering, each after its estimated time."""
    for tiling in family(problem.head_dim):
        workers = multiprocessors // tiling.cluster
        tiles = problem.batch * problem.heads * ceil_div(problem.q_len, tiling.rows)
        blocks = ceil_div(problem.kv_len, tiling.keys)
        if problem.causal and blocks > 1:
            yield _causal(tiling, tiles, min(blocks, ceil_div(problem.q_len, tiling.keys)), workers)
            continue
        waves = ceil_div(tiles, workers)
        # With a single block, a worker takes adjacent tiles, which can share their keys.
        whole = Launch(tiling, min(workers, tiles), tiles if blocks == 1 else 0)
        yield _time(tiling, waves, waves * blocks), whole
        if blocks >= 4:
            yield from _splits(tiling, tiles, blocks, workers)


def _causal(tiling: Tiling, tiles: int, blocks: int, workers: int) -> tuple[float, Launch]:
    if tiles <= workers:
        return _time(tiling, 1, blocks), Launch(tiling, tiles, 0)
    pairs = ceil_div(tiles, 2)  # Each of a long tile and a short one.
    waves = ceil_div(pairs, workers)
    time = _time(tiling, 2 * waves, waves * (blocks + ceil_div(tiling.rows, tiling.keys)))
    return time, Launch(tiling, min(workers, pairs), 0)


def _splits(
    tiling: Tiling, tiles: int, blocks: int, workers: int
) -> Iterator[tuple[float, Launch]]:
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


def _time(tiling: Tiling, tasks: int, blocks: int, folds: int = 0) -> float:
    """Microseconds for the busiest worker, fitted to measurements. Only the order matters."""
    per_key = _STEP[tiling.groups] * (tiling.width + 64) / 32400
    per_task = 0.26 + 0.0031 * tiling.groups * tiling.keys
    joining = 1.3 + 72 * per_key * folds if folds else 0
    return per_key * tiling.keys * blocks + per_task * tasks + joining


def _supported(p: Problem) -> bool:
    return (
        takes(p.head_dim, p.dtype)
        and p.value_dim == p.head_dim
        and p.mask_dtype is None
        and p.aligned
        and 1e-20 < p.scale < 1e20
        and p.batch * p.heads * p.q_len < 2**30
        and p.kv_len < 2**27
        and _addressable(p.q_strides, p.q_len)
        and _addressable(p.k_strides, p.kv_len)
        and _addressable(p.v_strides, p.kv_len)
    )


def _addressable(strides: Strides, rows: int) -> bool:
    """TMA needs adjacent columns, and other steps in multiples of 16 bytes."""
    batch, head, row, column = strides
    steps = batch | head | row
    return column == 1 and steps % 8 == 0 and steps < 2**39 and (row > 0 or rows == 1)
