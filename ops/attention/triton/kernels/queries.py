"""The backward's first pass: a program owns queries, and sums dq over the keys."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from .build import NO_MASK
from .gradients import derive, weigh
from .heads import hold, load, product, rows_of
from .scores import LOG2_E, cap, dropout_words
from .sums import add_product, begin_sums, finish_sums
from .walks import loop, position, restrict, walk_keys


@triton.jit
def make_stats(x, tile, out, lse, d_lse, has_d_lse, C: tl.constexpr):
    """The tile's lse in the variant's unit, and its delta. `lse` and `d_lse` point at its own."""
    row = tile.at.q_first + tile.first
    d_out = rows_of(x.d_out, tile.at.batch, tile.head, row, tile.index, tile.ok)
    results = rows_of(out, tile.at.batch, tile.head, row, tile.index, tile.ok)
    delta = tl.zeros([C.BLOCK_M], tl.float32)
    for first in tl.range(0, out.width, 64, num_stages=1):
        both = load(d_out, first, 64).to(tl.float32) * load(results, first, 64).to(tl.float32)
        delta += tl.sum(both, 1)
    if has_d_lse:
        delta -= tl.load(d_lse, tile.ok, other=0.0)
    levels = tl.load(lse, tile.ok, other=0.0)
    # A query that saw no key gets weights of 0.
    levels = tl.where(levels == -float("inf"), float("inf"), levels)
    return levels if C.NATURAL else levels * LOG2_E, delta


@triton.jit
def sum_over_keys(x, tile, lse, delta, stats, dq, C: tl.constexpr):
    """Fill the target `dq`, and leave the tile's stats at `stats` for the other passes."""
    at, terms, query = tile.at, x.terms, (tile.first + tile.index)[:, None]
    tl.store(stats, lse, tile.ok)
    tl.store(stats + x.stats_len, delta, tile.ok)
    q = rows_of(x.q, at.batch, tile.head, at.q_first + tile.first, tile.index, tile.ok)
    d_out = rows_of(x.d_out, at.batch, tile.head, at.q_first + tile.first, tile.index, tile.ok)
    held_q, held_d_out = hold(q, C.HEAD, C.HEAD_PART, C), hold(d_out, C.VALUE, C.VALUE_PART, C)
    walk = walk_keys(tile, tile.first + C.BLOCK_M - 1, x.mask, terms, dq.splits, C)
    words = dropout_words(terms, at.batch * x.heads + tile.head, C)
    kv_head, mask_rows = tile.head // x.group, tile.index * x.mask.row

    sums = begin_sums(dq, C.HEAD, C.HEAD_PART, C)
    total = tl.zeros([C.BLOCK_M], tl.float32)
    for edge in tl.static_range(0 if C.TAIL else 1, 2):
        start, stop, key = loop(walk, edge, C)
        if start < stop:
            for step in tl.range(start, stop, key.shape[0]):
                first_key, key_ok = position(walk, step, key, edge, C)
                k = rows_of(x.k, at.batch, kv_head, at.k_first + first_key, key, key_ok)
                v = rows_of(x.v, at.batch, kv_head, at.k_first + first_key, key, key_ok)
                products, d_weights = product(held_q, q, k, C), product(held_d_out, d_out, v, C)
                scores, slope = cap(products, terms, C)
                scores = restrict(scores, tile, walk, first_key, x.mask, mask_rows, terms, edge, C)
                weights = weigh(scores, lse[:, None], terms, C)
                total += tl.sum(weights, 1)
                place = (first_key + key)[None, :]
                d_scores, _ = derive(
                    weights, d_weights, delta[:, None], words, query, place, terms, C
                )
                sums = add_product(sums, dq, 1.0, d_scores * slope, k, C.HEAD_PART, C)

    factor = tl.full([C.BLOCK_M], 1.0, tl.float32)
    if C.NATURAL and C.MASK != NO_MASK:
        # Where a mask lowers a whole row by 1e9, say, lse has rounded the number of keys away.
        factor = tl.where((lse < -4096) & (total > 0), 1 / total, 1.0) if dq.splits == 1 else factor
        tl.store(stats + 2 * x.stats_len, factor, tile.ok)
    finish_sums(sums, dq, (factor * terms.scale)[:, None], C.HEAD_PART, C)
