"""Loading, multiplying and storing rows of a head, whatever its size.

Triton's tiles are powers of two, so rows are held as a tuple of parts side by side (80 columns are
64 + 16), and the tensor cores do little work on padding.
"""

# Triton reads a kernel's annotations as its own types, so its parameters cannot have Python's.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl


class Strided(NamedTuple):
    """A tensor `[batch, heads, length, width]`: its address, its four strides and its width."""

    start: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor
    column: tl.tensor
    width: tl.tensor


class Rows(NamedTuple):
    """Rows of one, at `start + offsets`. Those that are not `ok` read as zeros."""

    start: tl.tensor
    offsets: tl.tensor
    ok: tl.tensor
    column: tl.tensor
    width: tl.tensor


@triton.jit
def rows_of(x, batch, head, first, index, ok):
    """Rows `first + index`. Only `first` is multiplied in 64 bits, which is once for them all."""
    start = x.start + tl.cast(batch, tl.int64) * x.batch + tl.cast(head, tl.int64) * x.head
    return Rows(start + tl.cast(first, tl.int64) * x.row, index * x.row, ok, x.column, x.width)


@triton.jit
def from_column(rows, first):
    start = rows.start + first * rows.column
    return Rows(start, rows.offsets, rows.ok, rows.column, rows.width - first)


@triton.jit
def _pointers(rows, first, WIDTH: tl.constexpr):
    column = first + tl.arange(0, WIDTH)
    pointers = rows.start + (rows.offsets[:, None] + column[None, :] * rows.column)
    return pointers, rows.ok[:, None] & (column < rows.width)[None, :]


@triton.jit
def load(rows, first, WIDTH: tl.constexpr):
    pointers, ok = _pointers(rows, first, WIDTH)
    return tl.load(pointers, ok, other=0.0)


@triton.jit
def store(rows, first, tile):
    pointers, ok = _pointers(rows, first, tile.shape[1])
    tl.store(pointers, tile, ok)


@triton.jit
def hold(rows, SIZE: tl.constexpr, PART: tl.constexpr, C: tl.constexpr):
    """The parts of its own rows that a program keeps: all of them, or none with a CHUNK."""
    parts = ()  # type: tuple[tl.tensor, ...]
    if not C.CHUNK:
        for first in tl.static_range(0, SIZE, PART):
            parts += (load(rows, first, PART if first + PART <= SIZE else SIZE - first),)
    return parts


@triton.jit
def dot(left, right, sums):
    """For float32, six GEMMs of bfloat16 parts keep all the bits. 16-bit inputs ignore that."""
    return tl.dot(left, right, sums, input_precision="bf16x6" if left.dtype.is_fp32() else "tf32")


@triton.jit
def product(held, own, other, C: tl.constexpr):
    """`own @ other.T`, where `held` is what `hold` made of `own`."""
    result = tl.zeros([own.offsets.shape[0], other.offsets.shape[0]], tl.float32)
    if C.CHUNK:
        for first in tl.range(0, own.width, C.CHUNK):
            left, right = load(own, first, C.CHUNK), load(other, first, C.CHUNK).T
            if C.COLUMNS:
                result = dot(left, right, result)
            else:
                # TF32 parts are cheaper to make, and lose less than a sum of this length does.
                result = tl.dot(left, right, result, input_precision="tf32x3")
    else:
        for i in tl.static_range(len(held)):
            result = dot(held[i], load(other, i * held[0].shape[1], held[i].shape[1]).T, result)
    return result
