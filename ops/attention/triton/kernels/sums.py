"""A result's running sums: in registers or, for wide heads in float32, in memory.

Sums that outgrow the registers are otherwise shared among programs by their columns, and each of
those computes all the scores again. A float32 GEMM is slow enough to hide the traffic instead.
There, barriers order the loads and stores, since an element may pass from thread to thread.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

from .heads import Rows, dot, from_column, load, store


class Target(NamedTuple):
    """Where sums go: to the `result`, or to a float32 `part` if several programs split them."""

    result: Rows
    part: Rows
    splits: tl.tensor
    first_column: tl.tensor


@triton.jit
def _in_memory(target):
    result, part = target.result, target.part
    start = tl.where(target.splits == 1, result.start, part.start)
    offsets = tl.where(target.splits == 1, result.offsets, part.offsets)
    tl.debug_barrier()
    return Rows(start, offsets, result.ok, 1, result.width)


@triton.jit
def begin_sums(target, SIZE: tl.constexpr, PART: tl.constexpr, C: tl.constexpr):
    """Zeros: a tuple of parts, which is empty if they are in memory."""
    sums = ()  # type: tuple[tl.tensor, ...]
    if C.COLUMNS:
        HELD: tl.constexpr = SIZE if SIZE < C.COLUMNS else C.COLUMNS
        for first in tl.static_range(0, HELD, PART):
            sums += (
                tl.zeros([C.BLOCK_M, PART if first + PART <= HELD else HELD - first], tl.float32),
            )
    else:
        memory = _in_memory(target)
        for first in tl.range(0, memory.width, PART):
            store(memory, first, tl.zeros([C.BLOCK_M, PART], tl.float32))
    return sums


@triton.jit
def add_product(sums, target, fade, weights, rows, PART: tl.constexpr, C: tl.constexpr):
    """`sums * fade + weights @ rows`. Triton merges these loads with those of `product`."""
    rounded = weights.to(C.DTYPE)
    result = ()  # type: tuple[tl.tensor, ...]
    if C.COLUMNS:
        rows = from_column(rows, target.first_column)
        for i in tl.static_range(len(sums)):
            result += (dot(rounded, load(rows, i * PART, sums[i].shape[1]), sums[i] * fade),)
    else:
        memory = _in_memory(target)
        for first in tl.range(0, memory.width, PART):
            part = dot(rounded, load(rows, first, PART), tl.zeros([C.BLOCK_M, PART], tl.float32))
            store(memory, first, load(memory, first, PART) * fade + part)
    return result


@triton.jit
def _store_all(rows, sums, factor, PART: tl.constexpr):
    for i in tl.static_range(len(sums)):
        store(rows, i * PART, sums[i] * factor)


@triton.jit
def finish_sums(sums, target, factor, PART: tl.constexpr, C: tl.constexpr):
    """Leave `sums * factor` in the target."""
    if not C.COLUMNS:
        memory = _in_memory(target)
        for first in tl.range(0, memory.width, PART):
            store(memory, first, load(memory, first, PART) * factor)
    elif target.splits == 1:
        _store_all(from_column(target.result, target.first_column), sums, factor, PART)
    else:
        _store_all(from_column(target.part, target.first_column), sums, factor, PART)
