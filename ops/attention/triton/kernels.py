"""Attention in Triton: one pass over the keys, with an online softmax.

A program owns BLOCK_M queries of one head and walks the keys BLOCK_N at a time. Triton's tiles are
powers of two, so a head is two tiles side by side, WIDE + NARROW columns (80 is 64 + 16), and the
tensor cores do little work on padding. A head of over VALUES columns would not fit the registers,
so several programs share it: each computes all the scores and VALUES columns of the result. Where
its queries do not fit shared memory either, they are read again for each tile of keys, CHUNK
columns at a time. When there are too few programs to fill the GPU, `splits` of them share the keys
and `combine` merges their partial results.

Long sequences are bound by the exponentials and the tensor cores, which Triton overlaps only
across programs, and short ones by memory latency.

One source serves every variant. Tuned ones declare unit column strides, 32-bit row strides and
alignment, which gives 16-byte asynchronous loads; the general one declares nothing.
"""

# Triton reads a kernel's annotations as its own types, so its parameters cannot have Python's.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

# How a variant reads the mask.
NO_MASK = tl.constexpr(0)
KEY_MASK = tl.constexpr(1)  # the same for every query
FULL_MASK = tl.constexpr(2)
ANY_MASK = tl.constexpr(3)  # absent or of any dtype, as `mask_bytes` says

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts finite, so a row of -inf gives weights of 0 and not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _load(base, rows, row_stride, row_ok, column_stride, columns, first, WIDTH: tl.constexpr):
    column = first + tl.arange(0, WIDTH)
    pointers = base + (rows[:, None] * row_stride + column[None, :] * column_stride)
    return tl.load(pointers, row_ok[:, None] & (column < columns)[None, :], other=0.0)


@triton.jit
def _store(base, tile, rows, row_stride, row_ok, columns, FIRST: tl.constexpr):
    column = FIRST + tl.arange(0, tile.shape[1])
    pointers = base + (rows[:, None] * row_stride + column[None, :])
    tl.store(pointers, tile, row_ok[:, None] & (column < columns)[None, :])


@triton.jit
def _bias(pointers, ok):
    """A mask's entries as terms to add to the scores."""
    entries = tl.load(pointers, ok, other=0)
    if entries.dtype.is_int():
        bias = tl.where(entries != 0, 0.0, float("-inf"))
    else:
        bias = entries.to(tl.float32)
    return bias


@triton.jit
def _apply_mask(scores, mask, start, rows, row_stride, row_ok, keys, key_stride, key_ok, mask_bytes,
                DTYPE: tl.constexpr, MASK: tl.constexpr):  # fmt: skip
    if MASK == KEY_MASK:
        scores += _bias(mask + start + keys * key_stride, key_ok)[None, :]
    else:
        offsets = rows[:, None] * row_stride + keys[None, :] * key_stride
        ok = row_ok[:, None] & key_ok[None, :]
        if MASK == FULL_MASK or mask_bytes == 1:
            scores += _bias(mask + start + offsets, ok)
        elif mask_bytes == 2:
            scores += _bias(mask.to(tl.pointer_type(DTYPE)) + start + offsets, ok)
        elif mask_bytes == 4:
            scores += _bias(mask.to(tl.pointer_type(tl.float32)) + start + offsets, ok)
    return scores


@triton.jit
def _hide_after(scores, last):
    return tl.where(tl.arange(0, scores.shape[1])[None, :] <= last[:, None], scores, float("-inf"))


@triton.jit
def attend(
    q, k, v, mask, out, partial,
    q_batch, q_head, q_row, q_column,
    k_batch, k_head, k_row, k_column,
    v_batch, v_head, v_row, v_column,
    mask_batch, mask_head, mask_row, mask_column,
    out_batch, out_head, out_row,
    heads, group, q_len, kv_len, head_dim, value_dim,
    scale, causal, mask_bytes, splits, split_len,
    WIDE: tl.constexpr, NARROW: tl.constexpr, VALUES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, MASK: tl.constexpr,
    TAIL: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs read the same keys, which keeps those in L2.
    program = tl.program_id(0)
    shares = tl.cdiv(value_dim, VALUES) if VALUES < WIDE else 1
    first_column = program % shares * VALUES
    program //= shares
    tiles = tl.cdiv(q_len, BLOCK_M)
    # The last queries go first, because under `causal` they take longest.
    first_row = (tiles - 1 - program % tiles) * BLOCK_M
    program //= tiles
    part = program.to(tl.int64)
    split = program % splits
    program //= splits
    batch = (program // heads).to(tl.int64)
    head = (program % heads).to(tl.int64)
    kv_head = (program % heads // group).to(tl.int64)

    q += batch * q_batch + head * q_head + first_row.to(tl.int64) * q_row
    k += batch * k_batch + kv_head * k_head
    v += batch * v_batch + kv_head * v_head + first_column * v_column
    mask_start = batch * mask_batch + head * mask_head + first_row.to(tl.int64) * mask_row
    rows = tl.arange(0, BLOCK_M)
    row_ok = rows < q_len - first_row
    columns = value_dim - first_column

    if not CHUNK:
        q_wide = _load(q, rows, q_row, row_ok, q_column, head_dim, 0, WIDE)
    sum_wide = tl.zeros([BLOCK_M, VALUES], tl.float32)
    if NARROW:
        q_narrow = _load(q, rows, q_row, row_ok, q_column, head_dim, WIDE, NARROW)
        sum_narrow = tl.zeros([BLOCK_M, NARROW], tl.float32)
    top = tl.full([BLOCK_M], LOWEST, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    # Without a mask the scale is positive and joins the exponent. With one, scores stay in natural
    # units, where a mask filled with the lowest finite number does not overflow.
    unit = scale * LOG2_E if MASK == NO_MASK else LOG2_E

    begin = split * split_len
    end = begin + tl.minimum(split_len, kv_len - begin)
    # Every query of the tile sees the keys before `clear`.
    clear = end
    if causal:
        clear = tl.minimum(end, first_row + 1)
        end = tl.minimum(end, first_row + BLOCK_M)
    last_seen = tl.where(causal != 0, tl.minimum(first_row + rows, end - 1), end - 1)
    middle = tl.maximum(begin, clear // BLOCK_N * BLOCK_N)

    k += begin.to(tl.int64) * k_row
    v += begin.to(tl.int64) * v_row
    mask_start += begin.to(tl.int64) * mask_column

    # With a TAIL, a first loop takes the whole tiles before `middle` with no bounds to check, and a
    # second takes the ragged or causal edge. Without one, the second loop takes everything.
    for edge in tl.static_range(0 if TAIL else 1, 2):
        keys = tl.arange(0, TAIL if edge * TAIL else BLOCK_N)
        for first_key in tl.range(
            middle if edge * TAIL else begin, end if edge else middle, keys.shape[0]
        ):
            key_ok = keys < end - first_key if edge else tl.full([BLOCK_N], 1, tl.int1)
            if CHUNK:
                scores = tl.zeros([BLOCK_M, keys.shape[0]], tl.float32)
                for at in tl.range(0, head_dim, CHUNK):
                    q_chunk = _load(q, rows, q_row, row_ok, q_column, head_dim, at, CHUNK)
                    k_chunk = _load(k, keys, k_row, key_ok, k_column, head_dim, at, CHUNK)
                    scores = tl.dot(q_chunk, k_chunk.T, scores, input_precision=PRECISION)
            else:
                k_wide = _load(k, keys, k_row, key_ok, k_column, head_dim, 0, WIDE)
                scores = tl.dot(q_wide, k_wide.T, input_precision=PRECISION)
            if NARROW:
                k_narrow = _load(k, keys, k_row, key_ok, k_column, head_dim, WIDE, NARROW)
                scores = tl.dot(q_narrow, k_narrow.T, scores, input_precision=PRECISION)
            if MASK != NO_MASK:
                scores = _apply_mask(
                    scores * scale, mask, mask_start, rows, mask_row, row_ok,
                    keys, mask_column, key_ok, mask_bytes, q.dtype.element_ty, MASK,
                )  # fmt: skip
            if edge * TAIL:
                scores = _hide_after(scores, last_seen - first_key)
            elif not TAIL:  # noqa: SIM102 (decided at compile time, unlike the next)
                if first_key + BLOCK_N > clear:
                    scores = _hide_after(scores, last_seen - first_key)

            new_top = tl.maximum(top, tl.max(scores, 1))
            # One fused multiply-add would be 3% faster, and overflow for very large scores.
            weights = tl.exp2((scores - new_top[:, None]) * unit)
            fade = tl.exp2((top - new_top) * unit)
            top = new_top
            total = total * fade + tl.sum(weights, 1)
            rounded = weights.to(v.dtype.element_ty)
            v_wide = _load(v, keys, v_row, key_ok, v_column, columns, 0, VALUES)
            sum_wide = tl.dot(rounded, v_wide, sum_wide * fade[:, None], input_precision=PRECISION)
            if NARROW:
                v_narrow = _load(v, keys, v_row, key_ok, v_column, columns, WIDE, NARROW)
                sum_narrow = tl.dot(
                    rounded, v_narrow, sum_narrow * fade[:, None], input_precision=PRECISION
                )
            k += keys.shape[0] * k_row
            v += keys.shape[0] * v_row
            mask_start += keys.shape[0] * mask_column

    if splits == 1:
        inverse = tl.where(total == 0, 0.0, 1.0 / total)[:, None]
        out += batch * out_batch + head * out_head + first_row.to(tl.int64) * out_row + first_column
        _store(out, sum_wide * inverse, rows, out_row, row_ok, columns, 0)
        if NARROW:
            _store(out, sum_narrow * inverse, rows, out_row, row_ok, columns, WIDE)
    else:
        # [batch, heads, splits, q_len] rows, each of the sums and then `top` and `total`.
        width = value_dim + 8
        partial += (part * q_len + first_row) * width
        _store(partial + first_column, sum_wide, rows, width, row_ok, columns, 0)
        if NARROW:
            _store(partial, sum_narrow, rows, width, row_ok, columns, WIDE)
        if first_column == 0:
            tl.store(partial + rows * width + value_dim, top, row_ok)
            tl.store(partial + rows * width + value_dim + 1, total, row_ok)


@triton.jit
def combine(
    partial, out, out_batch, out_head, out_row, heads, q_len, value_dim, splits, unit,
    SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Merge one query's partial results, always in the same order."""
    row = (tl.program_id(0) % q_len).to(tl.int64)
    pair = (tl.program_id(0) // q_len).to(tl.int64)
    split = tl.arange(0, SPLITS)
    used = split < splits
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    starts = partial + ((pair * splits + split) * q_len + row) * (value_dim + 8)
    top = tl.load(starts + value_dim, used, other=LOWEST)
    total = tl.load(starts + value_dim + 1, used, other=0.0)
    sums = tl.load(
        starts[:, None] + column[None, :], used[:, None] & (column < value_dim)[None, :], other=0.0
    )
    fade = tl.exp2((top - tl.max(top, 0)) * unit)
    whole = tl.sum(total * fade, 0)
    result = tl.sum(sums * fade[:, None], 0) * tl.where(whole == 0, 0.0, 1.0 / whole)
    out += pair // heads * out_batch + pair % heads * out_head + row * out_row
    tl.store(out + column, result, column < value_dim)
