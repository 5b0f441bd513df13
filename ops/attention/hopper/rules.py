"""Which tiling serves a problem, and how its work is divided. docs/hopper.md has the figures."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import torch

from opbuild.ops.attention.hopper.tiling import Launch, Tiling, ceil_div
from opbuild.ops.attention.protocol import Problem

# Decoding is Triton's, whose tiles hold a whole group of heads; ours would be nearly empty.
_FEWEST_QUERIES = 16

# The model of a launch's time, in microseconds on an H100. Only the ratios matter.
_PER_KEY = {1: 1.55, 2: 1.2, 3: 1.0, 4: 1.0}  # More warpgroups hide more of each other's latency.
_PER_TASK = 0.35  # For each warpgroup.
_TO_SPLIT = 2.0


@cache
def family(head_dim: int) -> tuple[Tiling, ...]:
    """The tilings of a head size. They are few, as each is a build."""
    width = 8 * ceil_div(head_dim, 8)
    steps = ceil_div(width, 16)
    if width > 256:
        half = 64 * ceil_div(width, 128)
        return (Tiling(half, 64, 2, query_stages=1, held_steps=8, paired=True),)
    if width > 160:
        return (Tiling(width, 64, 2, query_stages=1, held_steps=8),)
    if width > 128:
        return (
            Tiling(width, 80, 2, held_steps=steps, panel=32),
            Tiling(width, 80, 1, panel=32, stages=3),
        )
    if width > 80:
        return Tiling(width, 64, 3, stages=3), Tiling(width, 128, 2, held_steps=steps)
    if width > 64:
        return Tiling(width, 128, 2, overlap=True), Tiling(width, 80, 2)
    if width > 40:
        return (
            Tiling(width, 128, 3, stages=3),
            Tiling(width, 128, 2, stages=3, held_steps=steps, overlap=True),
            Tiling(width, 80, 3, query_stages=3),
            Tiling(width, 80, 1),
        )
    return (Tiling(width, 80, 4, stages=4, polynomial=1),)


def choose(problem: Problem, multiprocessors: int) -> Launch | None:
    """The launch for a problem, or None for one that these kernels do not take."""
    if problem.q_len < _FEWEST_QUERIES or not _supported(problem):
        return None
    return fastest(problem, multiprocessors)


def fastest(problem: Problem, multiprocessors: int) -> Launch:
    return min(options(problem, multiprocessors), key=lambda option: option[0])[1]


def options(problem: Problem, multiprocessors: int) -> Iterator[tuple[float, Launch]]:
    """Every launch worth considering, after its estimated time."""
    for tiling in family(problem.head_dim):
        workers = multiprocessors // tiling.cluster
        tiles = problem.batch * problem.heads * ceil_div(problem.q_len, tiling.rows)
        blocks = ceil_div(problem.kv_len, tiling.keys)
        block = tiling.groups * tiling.keys * _PER_KEY[tiling.groups] * (tiling.width + 48) / 34000
        task = tiling.groups * _PER_TASK
        waves = ceil_div(tiles, workers)
        if problem.causal and blocks > 1:
            waves = 2 * ceil_div(tiles, 2 * workers) if tiles >= 2 * workers else 2 * waves
            yield waves * (task + block * (blocks + 1) / 2), Launch(tiling, min(workers, tiles), 0)
            continue
        shared = tiles if blocks == 1 else 0
        yield waves * (task + block * blocks), Launch(tiling, min(workers, tiles), shared)
        if blocks < 4:
            continue
        if tiles > workers:
            time = _TO_SPLIT + (waves + 1) * task + block * ceil_div(tiles * blocks, workers)
            yield time, Launch(tiling, workers, workers + tiles % workers, splits_keys=True)
            continue
        for used in (tiles * min(workers // tiles, blocks // 2), min(workers, tiles * blocks // 2)):
            time = _TO_SPLIT + (used / tiles + (used % tiles > 0)) * task
            time += block * ceil_div(tiles * blocks, used)
            yield time, Launch(tiling, used, tiles, splits_keys=True)


def _supported(p: Problem) -> bool:
    return (
        p.dtype in (torch.float16, torch.bfloat16)
        and p.mask_dtype is None
        and p.aligned
        and p.value_dim == p.head_dim
        and p.head_dim % 8 == 0
        and 1e-20 < p.scale < 1e20
        and p.batch * p.heads * p.q_len < 2**30
        and p.kv_len < 2**27
        and _addressable(p.q_strides, p.q_len)
        and _addressable(p.k_strides, p.kv_len)
        and _addressable(p.v_strides, p.kv_len)
    )


def _addressable(strides: tuple[int, int, int, int], rows: int) -> bool:
    """The copy engine needs adjacent columns, and every other step a multiple of 16 bytes."""
    batch, head, row, column = strides
    return column == 1 and (batch | head | row) % 8 == 0 and (row > 0 or rows == 1)
