"""The backward's third pass: a program owns a tile of an additive mask's gradient.

It sums over whatever the mask is broadcast along, which atomics would do in no fixed order.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from .gradients import derive, read_stats, stats_of, weigh
from .heads import hold, product, rows_of
from .schedule import plain_sequence
from .scores import cap, dropout_words, masked, read_mask


@triton.jit
def _d_scores(x, at, head, first, first_key, C: tl.constexpr):
    terms, index, key = x.terms, tl.arange(0, C.BLOCK_M), tl.arange(0, C.BLOCK_N)
    ok, key_ok = index < at.q_len - first, key < at.kv_len - first_key
    q = rows_of(x.q, at.batch, head, first, index, ok)
    d_out = rows_of(x.d_out, at.batch, head, first, index, ok)
    k = rows_of(x.k, at.batch, head // x.group, first_key, key, key_ok)
    v = rows_of(x.v, at.batch, head // x.group, first_key, key, key_ok)
    scores, _ = cap(product(hold(q, C.HEAD, C.HEAD_PART, C), q, k, C), terms, C)
    d_weights = product(hold(d_out, C.VALUE, C.VALUE_PART, C), d_out, v, C)

    offsets = index[:, None] * x.mask.row + key[None, :] * x.mask.column
    within = ok[:, None] & (key < x.mask.width - first_key)[None, :]
    entries = read_mask(x.mask, at.batch, head, first, first_key, offsets, within, terms, C)
    pair, query, place = (
        at.batch * x.heads + head,
        (first + index)[:, None],
        (first_key + key)[None, :],
    )
    lse, delta, factor = read_stats(x, stats_of(x, at, pair) + first + index, ok, C)
    weights = weigh(masked(scores, entries), lse[:, None], terms, C) * factor[:, None]
    words = dropout_words(terms, pair, C)
    d_scores, _ = derive(weights, d_weights, delta[:, None], words, query, place, terms, C)
    seen = (place >= query + at.shift - terms.left) & (place <= query + at.shift + terms.right)
    return tl.where(seen & ok[:, None] & key_ok[None, :], d_scores, 0.0)


@triton.jit
def sum_over_copies(x, sequences, batches, d_mask, C: tl.constexpr):
    q_len, kv_len = sequences.q_len, sequences.kv_len
    sizes = tl.cdiv(kv_len, C.BLOCK_N), tl.cdiv(q_len, C.BLOCK_M), x.heads, batches
    strides = d_mask.column, d_mask.row, d_mask.head, d_mask.batch
    # The grid has the dimensions that the gradient has, and the loop has the others.
    program, steps = tl.program_id(0), 1
    own = ()  # type: tuple[tl.tensor, ...]
    counts = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(4):
        size = tl.where(strides[i] == 0, 1, sizes[i])
        own += (program % size,)
        counts += (sizes[i] // size,)
        program, steps = program // size, steps * counts[i]

    sums = tl.zeros([C.BLOCK_M, C.BLOCK_N], tl.float32)
    for step in tl.range(0, steps):
        first_key = (own[0] + step % counts[0]) * C.BLOCK_N
        first = (own[1] + step // counts[0] % counts[1]) * C.BLOCK_M
        head = own[2] + step // (counts[0] * counts[1]) % counts[2]
        at = plain_sequence(sequences, own[3] + step // (counts[0] * counts[1] * counts[2]))
        sums += _d_scores(x, at, head, first, first_key, C)

    index, key = tl.arange(0, C.BLOCK_M), own[0] * C.BLOCK_N + tl.arange(0, C.BLOCK_N)
    ok, key_ok = index < q_len - own[1] * C.BLOCK_M, key < kv_len
    if d_mask.row == 0:
        sums, ok = tl.sum(sums, 0)[None, :].broadcast_to(C.BLOCK_M, C.BLOCK_N), index == 0
    if d_mask.column == 0:
        sums, key_ok = tl.sum(sums, 1)[:, None].broadcast_to(C.BLOCK_M, C.BLOCK_N), key == 0
    rows = rows_of(d_mask, own[3], own[2], own[1] * C.BLOCK_M, index, ok)
    pointers = rows.start + rows.offsets[:, None] + key[None, :] * d_mask.column
    tl.store(pointers, sums, ok[:, None] & key_ok[None, :])
