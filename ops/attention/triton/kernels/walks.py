"""Which positions of the other sequence a tile has to visit, and which of those it sees.

What a causal call, a window or padded keys hide from a whole tile is never visited. Of the rest,
the tiles that every row sees whole are clear: a first loop takes them, with nothing to check. A
second takes the edges on both sides.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

from .build import KEY_MASK, NO_MASK
from .schedule import Sequence
from .scores import masked, read_mask


class Tile(NamedTuple):
    """A program's own rows: positions `first + index` of a sequence, as far as they are `ok`."""

    at: Sequence
    head: tl.tensor
    first: tl.tensor
    index: tl.tensor
    ok: tl.tensor


class Walk(NamedTuple):
    """Positions `begin` to `end`, of which `span` from `clear` on are whole, clear tiles."""

    begin: tl.tensor
    end: tl.tensor
    clear: tl.tensor
    span: tl.tensor


@triton.jit
def _reach(first, last, before, after, length, splits, BLOCK: tl.constexpr):
    """This split's share of what positions `first` to `last` see, `before` and `after` themselves.

    It begins at a multiple of 16, which keeps the loads of masks and stats wide.
    """
    begin = tl.maximum(first - before, 0) // 16 * 16
    end = tl.maximum(tl.minimum(length, last + after + 1), begin)
    if splits > 1:
        share = tl.cdiv(tl.cdiv(end - begin, BLOCK), splits) * BLOCK
        begin += tl.program_id(1) * share
        end = tl.maximum(tl.minimum(end, begin + share), begin)
    return begin, end


@triton.jit
def _walk(begin, end, low, high, BLOCK: tl.constexpr):
    """The walk in which the whole tiles from `low` to before `high` are clear."""
    clear = begin + tl.cdiv(tl.maximum(low, begin) - begin, BLOCK) * BLOCK
    span = (tl.maximum(tl.minimum(high, end), clear) - clear) // BLOCK * BLOCK
    return Walk(begin, end, clear, span)


@triton.jit
def _scan_mask(mask, tile, begin, end, terms, C: tl.constexpr):
    """Trim the hidden keys off both ends of a range, and find a run in which the mask does nothing.

    That is the longer of the runs before the mask's first entry that matters and after its last.
    """
    low, high = begin, begin
    # A few tiles do not repay the wait for this.
    if end - begin > 256:
        first_seen, last_seen, first_hole, last_hole = end, begin - 1, end, begin - 1
        for start in tl.range(begin, end, 2048):
            index = tl.arange(0, 2048)
            key, ok = start + index, index < end - start
            entries = read_mask(mask, tile.at.batch, tile.head, 0, start, index, ok, terms, C)
            bias = masked(tl.zeros([2048], tl.float32), entries)
            seen, hole = ok & (bias != -float("inf")), ok & (bias != 0)
            first_seen = tl.minimum(first_seen, tl.min(tl.where(seen, key, end), 0))
            last_seen = tl.maximum(last_seen, tl.max(tl.where(seen, key, -1), 0))
            first_hole = tl.minimum(first_hole, tl.min(tl.where(hole, key, end), 0))
            last_hole = tl.maximum(last_hole, tl.max(tl.where(hole, key, -1), 0))
        before = first_hole - begin > end - last_hole - 1
        low, high = tl.where(before, begin, last_hole + 1), tl.where(before, first_hole, end)
        begin = first_seen // 16 * 16
        end = tl.maximum(last_seen + 1, begin)
    return begin, end, low, high


@triton.jit
def walk_keys(tile, last, mask, terms, splits, C: tl.constexpr):
    """For a tile of queries, of which `last` is the last that could be in it."""
    at = tile.at
    first, last = tile.first + at.shift, tl.minimum(last, at.q_len - 1) + at.shift
    begin, end = _reach(first, last, terms.left, terms.right, at.kv_len, splits, C.BLOCK_N)
    low, high = last - terms.left, first + terms.right + 1
    if C.MASK == KEY_MASK:
        begin, end, open_low, open_high = _scan_mask(mask, tile, begin, end, terms, C)
        low, high = tl.maximum(low, open_low), tl.minimum(high, open_high)
    return _walk(begin, end, low, high, C.BLOCK_N)


@triton.jit
def walk_queries(tile, terms, splits, C: tl.constexpr):
    """For a tile of keys. A key is seen from `right` before it to `left` after it."""
    at = tile.at
    first, last = (
        tile.first - at.shift,
        tl.minimum(tile.first + C.BLOCK_M, at.kv_len) - 1 - at.shift,
    )
    begin, end = _reach(first, last, terms.right, terms.left, at.q_len, splits, C.BLOCK_N)
    return _walk(begin, end, last - terms.right, first + terms.left + 1, C.BLOCK_N)


@triton.jit
def loop(walk, EDGE: tl.constexpr, C: tl.constexpr):
    """The range of the first loop or of the one over the EDGEs, and the indices in a step.

    Skip an empty one with an `if`. ptxas would otherwise serialise every wgmma of some variants.
    """
    if not C.TAIL:
        start, stop = walk.begin, walk.end
    elif EDGE:
        start, stop = walk.begin, walk.end - walk.span
    else:
        start, stop = walk.clear, walk.clear + walk.span
    return start, stop, tl.arange(0, C.TAIL if EDGE * C.TAIL else C.BLOCK_N)


@triton.jit
def position(walk, step, index, EDGE: tl.constexpr, C: tl.constexpr):
    """Where a step starts, and which of its indices are within the walk."""
    if EDGE and C.TAIL:
        step += tl.where(step >= walk.clear, walk.span, 0)
    return step, index < walk.end - step if EDGE else tl.full(index.shape, 1, tl.int1)


@triton.jit
def hide(scores, walk, first, lowest, highest, EDGE: tl.constexpr, C: tl.constexpr):
    """Keep each row's columns `lowest` to `highest`, in a tile whose first column is `first`."""
    if EDGE and (C.TAIL != 0 or (first < walk.clear) | (first >= walk.clear + walk.span)):
        column = tl.arange(0, scores.shape[1])[None, :]
        low, high = tl.maximum(lowest, 0) - first, tl.minimum(highest, walk.end - 1) - first
        seen = (column >= low[:, None]) & (column <= high[:, None])
        scores = tl.where(seen, scores, -float("inf"))
    return scores


@triton.jit
def restrict(scores, tile, walk, first_key, mask, mask_rows, terms,
             EDGE: tl.constexpr, C: tl.constexpr):  # fmt: skip
    """Apply the mask and the window to the scores of a tile of queries."""
    at, key = tile.at, tl.arange(0, scores.shape[1])
    within = key < mask.width - first_key if EDGE else tl.full(key.shape, 1, tl.int1)
    if C.MASK == KEY_MASK:
        if EDGE:
            entries = read_mask(mask, at.batch, tile.head, 0, first_key, key, within, terms, C)
            scores = masked(scores, entries[None, :])
    elif C.MASK != NO_MASK:
        offsets = mask_rows[:, None] + key[None, :] * mask.column
        ok = tile.ok[:, None] & within[None, :]
        entries = read_mask(mask, at.batch, tile.head, tile.first, first_key, offsets, ok, terms, C)
        scores = masked(scores, entries)
    places = tile.first + at.shift + tile.index
    return hide(scores, walk, first_key, places - terms.left, places + terms.right, EDGE, C)
