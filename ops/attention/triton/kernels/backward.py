"""The backward: the weights are computed again from the log-sum-exp, a tile at a time.

It has a pass for dq, one for dk and dv, and one for an additive mask. No two programs add to the
same element, so results repeat bit for bit. That takes seven GEMMs where five and atomic sums of dq
would do, but in Triton those sums cost more than the two GEMMs. The tensor cores bound it, or on
GPUs without wgmma the reads of shared memory that feed them.

A wide head is SHARED as in the forward. There dk and dv also get programs of their own (APART),
which halves the registers for one more GEMM. When there are too few programs to fill the GPU,
`splits` of them share a walk and `add_parts` sums their results.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from .bias import sum_over_copies
from .build import Build
from .gradients import Inputs, stats_of, target_of
from .heads import Strided
from .keys import sum_over_queries
from .queries import make_stats, sum_over_keys
from .schedule import Sequences, is_padding, locate, take_turns
from .scores import Terms
from .walks import Tile


@triton.jit
def differentiate(
    q, k, v, mask, out, d_out, dq, dk, dv, d_mask, lse, d_lse, delta, seed, cu_q, cu_k,
    stats, dq_parts, dk_parts, dv_parts,
    q_batch, q_head, q_row, q_column,
    k_batch, k_head, k_row, k_column,
    v_batch, v_head, v_row, v_column,
    mask_batch, mask_head, mask_row, mask_column, mask_len, mask_bytes,
    out_batch, out_head, out_row, d_out_batch, d_out_head, d_out_row,
    dq_batch, dq_head, dq_row, dk_batch, dk_head, dk_row, dv_batch, dv_head, dv_row,
    d_mask_batch, d_mask_head, d_mask_row, d_mask_column,
    heads, group, q_len, kv_len, head_dim, value_dim,
    scale, softcap, left, right, lower_right, packed, threshold, dropout_scale,
    pairs, tiles, section, splits, stats_len, has_d_lse, has_delta,
    HEAD: tl.constexpr, HEAD_PART: tl.constexpr, VALUE: tl.constexpr, VALUE_PART: tl.constexpr,
    COLUMNS: tl.constexpr, CHUNK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    TAIL: tl.constexpr, MASK: tl.constexpr, NATURAL: tl.constexpr, SOFTCAP: tl.constexpr,
    DROPOUT: tl.constexpr, PACKED: tl.constexpr, SHARED: tl.constexpr,
    PASS: tl.constexpr, APART: tl.constexpr,
):  # fmt: skip
    C: tl.constexpr = Build(
        q.dtype.element_ty, HEAD, HEAD_PART, VALUE, VALUE_PART, COLUMNS, CHUNK, BLOCK_M, BLOCK_N,
        TAIL, MASK, NATURAL, SOFTCAP, DROPOUT, PACKED,
    )  # fmt: skip
    x = Inputs(
        Strided(q, q_batch, q_head, q_row, q_column, head_dim),
        Strided(k, k_batch, k_head, k_row, k_column, head_dim),
        Strided(v, v_batch, v_head, v_row, v_column, value_dim),
        Strided(mask, mask_batch, mask_head, mask_row, mask_column, mask_len),
        Strided(d_out, d_out_batch, d_out_head, d_out_row, 1, value_dim),
        Terms(scale, softcap, left, right, mask_bytes, seed, threshold, dropout_scale),
        heads, group, packed, stats, stats_len,
    )  # fmt: skip
    sequences = Sequences(q_len, kv_len, lower_right, packed, cu_q, cu_k)
    program, index = tl.program_id(0), tl.arange(0, BLOCK_M)
    head_shares = tl.cdiv(head_dim, COLUMNS) if SHARED else 1

    if PASS == "queries":
        pair, turn = take_turns(program // head_shares, pairs, tiles, section)
        at, first = locate(sequences, pair // heads, tiles - 1 - turn, cu_q, 1, C)
        if PACKED and first >= at.q_len:
            return
        tile = Tile(at, pair % heads, first, index, index < at.q_len - first)
        row = at.q_first + first
        number = pair.to(tl.int64) * q_len + row
        results = Strided(out, out_batch, out_head, out_row, 1, value_dim)
        own = number + index
        levels, deltas = make_stats(x, tile, results, lse + own, d_lse + own, has_d_lse, C)
        if has_delta:
            tl.store(delta + own, deltas, tile.ok)
        for_q, column = (
            Strided(dq, dq_batch, dq_head, dq_row, 1, head_dim),
            program % head_shares * COLUMNS,
        )
        target = target_of(for_q, tile, row, dq_parts, number, splits, column)
        sum_over_keys(x, tile, levels, deltas, stats_of(x, at, pair) + first + index, target, C)

    elif PASS == "keys":
        shares = head_shares + (tl.cdiv(value_dim, COLUMNS) if SHARED else 1) if APART else 1
        share, kv_heads = program % shares, heads // group
        pair, turn = take_turns(program // shares, pairs, tiles, section)
        at, first = locate(sequences, pair // kv_heads, turn, cu_k, 1, C)
        if PACKED and first >= at.kv_len:
            return
        tile = Tile(at, pair % kv_heads, first, index, index < at.kv_len - first)
        row = at.k_first + first
        number = pair.to(tl.int64) * kv_len + row
        for_k = Strided(dk, dk_batch, dk_head, dk_row, 1, head_dim)
        for_v = Strided(dv, dv_batch, dv_head, dv_row, 1, value_dim)
        column = (
            tl.where(share < head_shares, share, share - head_shares) * COLUMNS if SHARED else 0
        )
        to_k = target_of(for_k, tile, row, dk_parts, number, splits, column)
        to_v = target_of(for_v, tile, row, dv_parts, number, splits, column)
        if not APART or share < head_shares:
            sum_over_queries(x, tile, pair, to_k, to_v, True, not APART, C)
        else:
            sum_over_queries(x, tile, pair, to_k, to_v, False, True, C)

    else:
        for_mask = Strided(d_mask, d_mask_batch, d_mask_head, d_mask_row, d_mask_column, kv_len)
        sum_over_copies(x, sequences, pairs // heads, for_mask, C)


@triton.jit
def add_parts(
    parts, result, starts, result_batch, result_head, result_row, heads, length, width,
    splits, packed, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Sum the partial gradients of one query or key, always in the same order."""
    row, pair = tl.program_id(0) % length, tl.program_id(0) // length
    if is_padding(row, starts, packed):
        return
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    parts += tl.program_id(0).to(tl.int64) * splits * width + column
    sums = tl.zeros([COLUMNS], tl.float32)
    for split in tl.range(0, splits, loop_unroll_factor=4):
        sums += tl.load(parts + split * width, column < width, other=0.0)
    result += pair // heads * result_batch + pair % heads * result_head + row * result_row
    tl.store(result + column, sums, column < width)
