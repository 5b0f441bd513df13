"""What the backward's passes share: the queries' stats, and the derivative of a tile of scores."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

from .build import NO_MASK, in_use
from .heads import Rows, Strided, rows_of
from .scores import LOG2_E, Terms, kept
from .sums import Target


class Inputs(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    mask: Strided
    d_out: Strided
    terms: Terms
    heads: tl.tensor
    group: tl.tensor
    packed: tl.tensor
    stats: tl.tensor
    """For each pair of batch and head, the three rows of `stats_len` that `read_stats` reads."""
    stats_len: tl.tensor


@triton.jit
def stats_of(x, at, pair):
    """Where a sequence's stats start: at a multiple of 16, so that they load wide."""
    first = tl.where(x.packed != 0, at.q_first // 16 + at.batch, 0) * 16
    return x.stats + tl.cast(pair, tl.int64) * 3 * x.stats_len + first


@triton.jit
def read_stats(x, pointers, ok, C: tl.constexpr):
    """The queries' lse in the variant's unit, their delta, and a factor for their weights."""
    lse, delta = tl.load(pointers, ok, other=0.0), tl.load(pointers + x.stats_len, ok, other=0.0)
    factor = tl.full(lse.shape, 1.0, tl.float32)
    if C.NATURAL and C.MASK != NO_MASK:
        factor = tl.load(pointers + 2 * x.stats_len, ok, other=0.0)
    return lse, delta, factor


@triton.jit
def weigh(scores, lse, terms, C: tl.constexpr):
    exponent = (scores - lse) * LOG2_E if C.NATURAL else scores * (terms.scale * LOG2_E) - lse
    return tl.exp2(exponent)


@triton.jit
def derive(weights, d_weights, delta, words, query, key, terms, C: tl.constexpr):
    """The scores' gradient, and the weights that dropout keeps."""
    dropped = weights
    if C.DROPOUT and in_use(C.DROPOUT, terms.threshold):
        keep = kept(words, query, key, terms)
        dropped = tl.where(keep, weights, 0.0)
        d_weights = tl.where(keep, d_weights * terms.dropout_scale, 0.0)
    return weights * (d_weights - delta), dropped


@triton.jit
def target_of(gradient, tile, row, partial, number, splits, first_column):
    """For a tile at `row`. That is row `number` of `partial`, which is `[rows, splits, width]`."""
    result = rows_of(gradient, tile.at.batch, tile.head, row, tile.index, tile.ok)
    start = partial + (number * splits + tl.program_id(1)) * gradient.width
    part = Rows(start, tile.index * splits * gradient.width, tile.ok, 1, gradient.width)
    return Target(result, part, splits, first_column)
