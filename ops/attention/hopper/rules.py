"""Which tiling serves a problem, and how its work is divided. docs/hopper.md has the figures."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch

from opbuild.ops.attention.hopper.tiling import Launch, Tiling, ceil_div
from opbuild.ops.attention.protocol import Problem

_SHORT_KEYS = 80


class Family(NamedTuple):
    """The tilings of one head size."""

    long: Tiling
    short: Tiling


@cache
def family(head_dim: int) -> Family:
    width = 8 * ceil_div(head_dim, 8)
    if width > 256:
        paired = Tiling(64 * ceil_div(width, 128), 64, 2, query_stages=1, paired=True)
        return Family(paired, paired)
    if width > 128:
        wide = Tiling(width, 64, 2, query_stages=1)
        return Family(wide, wide)
    short = Tiling(width, _SHORT_KEYS, 2, query_stages=3, take_turns=False)
    if width > 64:
        return Family(Tiling(width, 128, 2, held_steps=ceil_div(width, 16)), short)
    return Family(Tiling(width, 128, 3, stages=3), short)


def choose(problem: Problem, multiprocessors: int) -> Launch | None:
    """The launch for a problem, or None for one that these kernels do not take."""
    if not _supported(problem):
        return None
    tilings = family(problem.head_dim)
    tiling = tilings.short if problem.kv_len <= _SHORT_KEYS else tilings.long
    return _divide(problem, tiling, multiprocessors // tiling.cluster)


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


def _divide(problem: Problem, tiling: Tiling, workers: int) -> Launch:
    tiles = problem.batch * problem.heads * ceil_div(problem.q_len, tiling.rows)
    blocks = ceil_div(problem.kv_len, tiling.keys)
    if blocks == 1:
        return Launch(tiling, min(workers, tiles), tiles)
    whole = Launch(tiling, min(workers, tiles), 0)
    if problem.causal or tiles * blocks / workers + 3 >= ceil_div(tiles, workers) * blocks:
        return whole
    if tiles > workers:
        return Launch(tiling, workers, workers + tiles % workers, splits_keys=True)
    return Launch(tiling, min(workers, tiles * blocks // 2), tiles, splits_keys=True)
