"""Copies a mask into rows that start at multiples of 16 entries."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def pad_mask(
    mask, padded, mask_batch, mask_head, mask_row, mask_column, heads, q_len, kv_len, rows, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`padded` is `[rows, width]`, and `rows` counts `[batch, heads, q_len]`."""
    tiles = tl.cdiv(width, COLUMNS)
    row = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    pair, ok = row // q_len, (row < rows)[:, None]
    mask += pair // heads * mask_batch + pair % heads * mask_head + row % q_len * mask_row
    entries = tl.load(mask[:, None] + column * mask_column, ok & (column < kv_len), other=0)
    tl.store(padded + row.to(tl.int64)[:, None] * width + column, entries, ok & (column < width))
