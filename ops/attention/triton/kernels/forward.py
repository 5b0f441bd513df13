"""The forward: one pass over the keys, with an online softmax.

A program owns BLOCK_M queries of one head and walks the keys that they see. In decoding, `fold`
heads that share their keys become rows of one tile, so the keys are read once. A head too wide for
the registers is SHARED: each program computes all the scores and some COLUMNS of the result. When
there are too few programs to fill the GPU, `splits` of them share the keys and `combine` merges
their partial results.

Long sequences are bound by the exponentials and the tensor cores, which Triton overlaps only
across programs, and short ones by memory latency.

One source serves every variant. Tuned ones declare unit column strides, 32-bit row strides and
alignment, which gives 16-byte asynchronous loads; the general one declares nothing.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from .build import Build, in_use
from .heads import Rows, Strided, hold, product, rows_of
from .schedule import Sequences, is_padding, locate, take_turns
from .scores import LOG2_E, LOWEST, Terms, cap, dropout_words, kept
from .sums import Target, add_product, begin_sums, finish_sums
from .walks import Tile, loop, position, restrict, walk_keys


@triton.jit
def _own_rows(x, tile, member, FOLD: tl.constexpr):
    """A tile's rows of a tensor. Each is of head `tile.head + member`."""
    rows = rows_of(x, tile.at.batch, tile.head, tile.at.q_first + tile.first, tile.index, tile.ok)
    if FOLD:
        rows = Rows(rows.start, rows.offsets + member * x.head, rows.ok, rows.column, rows.width)
    return rows


@triton.jit
def _normalise(peak, total, sinks, has_sinks, lse, has_lse, ok):
    """What a row's sums are multiplied by. Its denominator so far is `total * exp(peak)`."""
    fade = tl.full(total.shape, 1.0, tl.float32)
    if has_sinks:
        sink = tl.load(sinks, ok, other=0.0)
        higher = tl.maximum(tl.maximum(peak, sink), LOWEST)
        fade = tl.exp(peak - higher)
        peak, total = higher, total * fade + tl.exp(sink - higher)
    if has_lse:
        tl.store(lse, peak + tl.log(total), ok)
    return tl.where(total == 0, 0.0, fade / total)


@triton.jit
def attend(
    q, k, v, mask, out, partial, lse, sinks, seed, cu_q, cu_k,
    q_batch, q_head, q_row, q_column,
    k_batch, k_head, k_row, k_column,
    v_batch, v_head, v_row, v_column,
    mask_batch, mask_head, mask_row, mask_column, mask_len, mask_bytes,
    out_batch, out_head, out_row,
    heads, group, q_len, kv_len, head_dim, value_dim,
    scale, softcap, left, right, lower_right, packed, threshold, dropout_scale,
    pairs, tiles, section, splits, fold, has_lse, has_sinks,
    HEAD: tl.constexpr, HEAD_PART: tl.constexpr, VALUE: tl.constexpr, VALUE_PART: tl.constexpr,
    COLUMNS: tl.constexpr, CHUNK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    TAIL: tl.constexpr, MASK: tl.constexpr, NATURAL: tl.constexpr, SOFTCAP: tl.constexpr,
    DROPOUT: tl.constexpr, PACKED: tl.constexpr, SHARED: tl.constexpr,
    FOLD: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    C: tl.constexpr = Build(
        q.dtype.element_ty, HEAD, HEAD_PART, VALUE, VALUE_PART, COLUMNS, CHUNK, BLOCK_M, BLOCK_N,
        TAIL, MASK, NATURAL, SOFTCAP, DROPOUT, PACKED,
    )  # fmt: skip
    queries = Strided(q, q_batch, q_head, q_row, q_column, head_dim)
    keys = Strided(k, k_batch, k_head, k_row, k_column, head_dim)
    values = Strided(v, v_batch, v_head, v_row, v_column, value_dim)
    masks = Strided(mask, mask_batch, mask_head, mask_row, mask_column, mask_len)
    results = Strided(out, out_batch, out_head, out_row, 1, value_dim)
    terms = Terms(scale, softcap, left, right, mask_bytes, seed, threshold, dropout_scale)
    sequences = Sequences(q_len, kv_len, lower_right, packed, cu_q, cu_k)

    shares = tl.cdiv(value_dim, COLUMNS) if SHARED else 1
    first_column = tl.program_id(0) % shares * COLUMNS
    pair, turn = take_turns(tl.program_id(0) // shares, pairs, tiles, section)
    pair *= fold
    head = pair % heads
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
    # The last queries go first, because under `causal` they take longest.
    at, first_row = locate(sequences, pair // heads, tiles - 1 - turn, cu_q, fold, C)
    if PACKED and first_row >= at.q_len * fold:
        return
    row = first_row % fold + tl.arange(0, BLOCK_M)
    first, index, member = first_row // fold, row // fold, row % fold
    tile = Tile(at, head, first, index, index < at.q_len - first)
    own = _own_rows(queries, tile, member, FOLD)
    held = hold(own, HEAD, HEAD_PART, C)
    walk = walk_keys(tile, (first_row + BLOCK_M - 1) // fold, masks, terms, splits, C)
    mask_rows = _own_rows(masks, tile, member, FOLD).offsets
    words = dropout_words(terms, (at.batch * heads + head + member)[:, None], C)

    # Each query's number among `[batch, heads, q_len]`, which for packed ones is `[heads, total]`.
    number = (pair + member).to(tl.int64) * q_len + (at.q_first + first + index)
    # For each query and split, `partial` has the sums and then `top` and `total`.
    offsets = (number * splits + tl.program_id(1)) * (value_dim + 8)
    part = Rows(partial, offsets, tile.ok, 1, value_dim)
    target = Target(_own_rows(results, tile, member, FOLD), part, splits, first_column)
    sums = begin_sums(target, VALUE, VALUE_PART, C)
    top = tl.full([BLOCK_M], LOWEST, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    # In natural units, a mask filled with the lowest finite number does not overflow.
    unit = LOG2_E if NATURAL else scale * LOG2_E
    for edge in tl.static_range(0 if TAIL else 1, 2):
        start, stop, key = loop(walk, edge, C)
        if start < stop:
            for step in tl.range(start, stop, key.shape[0]):
                first_key, key_ok = position(walk, step, key, edge, C)
                rows = rows_of(keys, at.batch, head // group, at.k_first + first_key, key, key_ok)
                scores, _ = cap(product(held, own, rows, C), terms, C)
                scores = restrict(scores, tile, walk, first_key, masks, mask_rows, terms, edge, C)

                new_top = tl.maximum(top, tl.max(scores, 1))
                # One fused multiply-add would be 4% faster, and overflow for very large scores.
                weights = tl.exp2((scores - new_top[:, None]) * unit)
                fade = tl.exp2((top - new_top) * unit)
                top, total = new_top, total * fade + tl.sum(weights, 1)
                if DROPOUT and in_use(DROPOUT, threshold):
                    keep = kept(words, (first + index)[:, None], (first_key + key)[None, :], terms)
                    weights = tl.where(keep, weights, 0.0)
                rows = rows_of(values, at.batch, head // group, at.k_first + first_key, key, key_ok)
                sums = add_product(sums, target, fade[:, None], weights, rows, VALUE_PART, C)

    if DEPENDENT:
        # Any earlier, the next kernel's programs would crowd onto the multiprocessors with room.
        tl.extra.cuda.gdc_launch_dependents()
    factor = tl.full([BLOCK_M], 1.0, tl.float32)
    if splits == 1:
        peak, sink = top if NATURAL else top * scale, sinks + head + member
        factor = _normalise(peak, total, sink, has_sinks, lse + number, has_lse, tile.ok)
        factor = factor * dropout_scale if DROPOUT else factor
    elif first_column == 0:
        tl.store(partial + offsets + value_dim, top, tile.ok)
        tl.store(partial + offsets + value_dim + 1, total, tile.ok)
    finish_sums(sums, target, factor[:, None], VALUE_PART, C)


@triton.jit
def combine(
    partial, out, lse, sinks, cu_q, out_batch, out_head, out_row, heads, q_len, value_dim,
    splits, unit, dropout_scale, packed, has_lse, has_sinks,
    SPLITS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Merge one query's partial results, always in the same order. `unit` is that of their tops."""
    number = tl.program_id(0).to(tl.int64)
    row, pair = tl.program_id(0) % q_len, tl.program_id(0) // q_len
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if is_padding(row, cu_q, packed):
        return
    split = tl.arange(0, SPLITS)
    used = split < splits
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    starts = partial + (number * splits + split) * (value_dim + 8)
    top = tl.load(starts + value_dim, used, other=LOWEST)
    total = tl.load(starts + value_dim + 1, used, other=0.0)
    sums = tl.load(
        starts[:, None] + column[None, :], used[:, None] & (column < value_dim)[None, :], other=0.0
    )
    highest = tl.max(top, 0)
    fade = tl.exp2((top - highest) * (unit * LOG2_E))
    peak, whole, sink = highest * unit, tl.sum(total * fade, 0), sinks + pair % heads
    factor = _normalise(peak, whole, sink, has_sinks, lse + number, has_lse, splits > 0)
    result = tl.sum(sums * fade[:, None], 0) * (factor * dropout_scale)
    out += pair // heads * out_batch + pair % heads * out_head + row * out_row
    tl.store(out + column, result, column < value_dim)
