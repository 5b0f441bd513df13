"""What happens to a tile of scores between the GEMMs: the soft cap, the mask and dropout."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

from .build import ANY_MASK, in_use

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts finite, so a row of -inf gives weights of 0 and not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Terms(NamedTuple):
    """The numbers that define a call's scores. Query `p` sees keys `p - left` to `p + right`."""

    scale: tl.tensor
    softcap: tl.tensor
    left: tl.tensor
    right: tl.tensor
    mask_bytes: tl.tensor
    seed: tl.tensor
    threshold: tl.tensor
    dropout_scale: tl.tensor


@triton.jit
def _tanh(x, EXACT: tl.constexpr):
    """The GPU's own has 11 bits, and a cap of 50 would carry its error into the weights."""
    grown = tl.exp2(x * (2 * LOG2_E)) + 1
    if EXACT:
        square = x * x
        series = 62 / 2835 - square * (1382 / 155925)
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * series))
        result = tl.where(tl.abs(x) < 0.4, x + x * square * series, 1 - 2 / grown)
    else:
        root = tl.rsqrt(grown)
        result = tl.where(tl.abs(x) < 1 / 128, x, 1 - 2 * root * root)
    return result


@triton.jit
def cap(products, terms, C: tl.constexpr):
    """The scores before the mask, and the cap's derivative."""
    scores = products * terms.scale if C.NATURAL else products
    slope = tl.full(products.shape, 1.0, tl.float32)
    if C.SOFTCAP and in_use(C.SOFTCAP, terms.softcap):
        bent = _tanh(products * (terms.scale / terms.softcap), C.DTYPE.is_fp32())
        scores, slope = bent * terms.softcap, 1 - bent * bent
    return scores, slope


@triton.jit
def read_mask(mask, batch, head, query, key, offsets, ok, terms, C: tl.constexpr):
    """The entries at `offsets` from one of them: booleans, or terms to add to the scores."""
    first = tl.cast(batch, tl.int64) * mask.batch + tl.cast(head, tl.int64) * mask.head
    first += tl.cast(query, tl.int64) * mask.row + tl.cast(key, tl.int64) * mask.column
    if C.MASK == ANY_MASK:
        entries = tl.zeros(offsets.shape, tl.float32)
        if terms.mask_bytes == 1:
            entries = masked(entries, tl.load(mask.start + first + offsets, ok, other=0))
        elif terms.mask_bytes == 2:
            halves = mask.start.to(tl.pointer_type(C.DTYPE))
            entries = tl.load(halves + first + offsets, ok, other=0).to(tl.float32)
        elif terms.mask_bytes == 4:
            words = mask.start.to(tl.pointer_type(tl.float32))
            entries = tl.load(words + first + offsets, ok, other=0)
    else:
        entries = tl.load(mask.start + first + offsets, ok, other=0)
    return entries


@triton.jit
def masked(scores, entries):
    if entries.dtype.is_int():
        scores = tl.where(entries != 0, scores, -float("inf"))
    else:
        scores += entries.to(tl.float32)
    return scores


@triton.jit
def _mix(x, salt):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    return (x ^ (x >> 15) ^ salt) * 0x846CA68B


@triton.jit
def dropout_words(terms, pair, C: tl.constexpr):
    """The two words of dropout.py for `pair`, which is `batch * heads + head`."""
    start = tl.cast(pair, tl.uint32) * 0x9E3779B9
    salt = start
    if C.DROPOUT and in_use(C.DROPOUT, terms.threshold):
        start = _mix(_mix(start + tl.load(terms.seed).to(tl.uint32), 0), 0)
        salt = _mix(_mix(salt + tl.load(terms.seed + 1).to(tl.uint32), 0), 0)
    return start, salt


@triton.jit
def kept(words, query, key, terms):
    """Which weights dropout keeps. All the arguments broadcast."""
    place = words[0] + query.to(tl.uint32) * 0xC13FA9A9 + key.to(tl.uint32) * 0x91E10DA5
    return _mix(place, words[1]) >= terms.threshold
