"""The backward's second pass: a program owns keys, and sums dk and dv over the queries.

Its tiles of scores are transposed, so they feed the next GEMMs from registers.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from .build import KEY_MASK, NO_MASK
from .gradients import derive, read_stats, stats_of, weigh
from .heads import hold, product, rows_of
from .scores import cap, dropout_words, masked, read_mask
from .sums import add_product, begin_sums, finish_sums
from .walks import hide, loop, position, walk_queries


@triton.jit
def sum_over_queries(x, tile, pair, dk, dv, DK: tl.constexpr, DV: tl.constexpr, C: tl.constexpr):
    """Fill one or both of the targets `dk` and `dv`, from every head that reads these keys."""
    at, terms, mask, key = tile.at, x.terms, x.mask, (tile.first + tile.index)[:, None]
    k = rows_of(x.k, at.batch, tile.head, at.k_first + tile.first, tile.index, tile.ok)
    v = rows_of(x.v, at.batch, tile.head, at.k_first + tile.first, tile.index, tile.ok)
    held_k, held_v = hold(k, C.HEAD, C.HEAD_PART, C), hold(v, C.VALUE, C.VALUE_PART, C)
    walk = walk_queries(tile, terms, dk.splits, C)
    places, within = tile.first - at.shift + tile.index, tile.index < mask.width - tile.first
    members = x.group
    if C.MASK == KEY_MASK:
        own = read_mask(mask, at.batch, tile.head, 0, tile.first, tile.index, tile.ok, terms, C)
        seen = tile.ok & (masked(tl.zeros([C.BLOCK_M], tl.float32), own) != -float("inf"))
        members *= tl.max(seen.to(tl.int32), 0)

    dk_sums = begin_sums(dk, C.HEAD, C.HEAD_PART, C) if DK else ()
    dv_sums = begin_sums(dv, C.VALUE, C.VALUE_PART, C) if DV else ()
    for edge in tl.static_range(0 if C.TAIL else 1, 2):
        start, stop, index = loop(walk, edge, C)
        # One loop over both tiles and heads keeps its pipeline full, and takes fewer registers.
        steps = tl.cdiv(stop - start, index.shape[0]) * members
        if steps > 0:
            for step in tl.range(0, steps):
                first, ok = position(walk, start + step // x.group * index.shape[0], index, edge, C)
                head = tile.head * x.group + step % x.group
                q = rows_of(x.q, at.batch, head, at.q_first + first, index, ok)
                d_out = rows_of(x.d_out, at.batch, head, at.q_first + first, index, ok)
                stats = stats_of(x, at, pair * x.group + step % x.group) + first + index
                lse, delta, factor = read_stats(x, stats, ok, C)
                products = product(held_k, k, q, C)
                d_weights = product(held_v, v, d_out, C) if DK else products
                scores, slope = cap(products, terms, C)
                if C.MASK == KEY_MASK:
                    scores = masked(scores, own[:, None])
                elif C.MASK != NO_MASK:
                    offsets = tile.index[:, None] * mask.column + index[None, :] * mask.row
                    both = within[:, None] & ok[None, :]
                    entries = read_mask(
                        mask, at.batch, head, first, tile.first, offsets, both, terms, C
                    )
                    scores = masked(scores, entries)
                scores = hide(
                    scores, walk, first, places - terms.right, places + terms.left, edge, C
                )
                weights = weigh(scores, lse[None, :], terms, C) * factor[None, :]
                words, query = (
                    dropout_words(terms, at.batch * x.heads + head, C),
                    (first + index)[None, :],
                )
                d_scores, dropped = derive(
                    weights, d_weights, delta[None, :], words, query, key, terms, C
                )
                if DV:
                    dv_sums = add_product(dv_sums, dv, 1.0, dropped, d_out, C.VALUE_PART, C)
                if DK:
                    dk_sums = add_product(dk_sums, dk, 1.0, d_scores * slope, q, C.HEAD_PART, C)

    if DK:
        finish_sums(dk_sums, dk, terms.scale, C.HEAD_PART, C)
    if DV:
        finish_sums(dv_sums, dv, terms.dropout_scale, C.VALUE_PART, C)
