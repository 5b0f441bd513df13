"""Which variants can take a call, and which ones a bundle holds."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import cache, partial
from typing import NamedTuple

import torch

from opbuild.ops.attention.protocol import Backward, Problem, Strides
from opbuild.ops.attention.triton.arguments import is_mask_aligned
from opbuild.ops.attention.triton.tiles import GENERAL_HEADS, tile_for
from opbuild.ops.attention.triton.variants import (
    DTYPES,
    FEW_SPLITS,
    ITEM_BYTES,
    MASK_DTYPES,
    MAX_SPLITS,
    OPTIONS,
    PASSES,
    Helper,
    Variant,
)
from opbuild.ops.gpu import HOPPER

OLDEST = 80
# Tuned variants form offsets within a tile, of at most 256 rows, in 32 bits.
_MAX_ROW_STRIDE = 2**31 // 256 - 1024
_FEW_QUERIES = 16
_FEW_KEYS = 256


class Traits(NamedTuple):
    """What a variant assumes, apart from its tile."""

    dtype: str
    size: int
    value_size: int
    kind: str
    """Which table its tile comes from: see `tile_for`."""
    mask: str = "none"
    mask_dtype: str = "u8"
    align: int = 16
    options: str = "none"
    folded: bool = False


def candidates(problem: Problem, capability: int) -> list[Variant]:
    """The variants that can take a problem, fastest first. The last one is in every bundle."""
    strides = problem.q_strides, problem.k_strides, problem.v_strides, problem.out_strides
    return [forward_variant(capability, traits) for traits in _traits(problem, strides, True)]


def backward_candidates(b: Backward, capability: int) -> list[tuple[Variant, ...]]:
    """The same for the backward. Its passes go together, since they share a scratch format."""
    p = b.problem
    strides = [p.q_strides, p.k_strides, p.v_strides, p.out_strides]
    strides += [b.d_out_strides, b.dq_strides, b.dk_strides, b.dv_strides]
    passes = PASSES if b.d_mask_strides else PASSES[:2]
    return [_passes(capability, traits, passes) for traits in _traits(p, strides, False)]


def bundled(capability: int) -> list[Variant | Helper]:
    """General variants for every call, and tuned ones for the common calls."""
    if capability < OLDEST:
        return []
    dtypes, halves = DTYPES.values(), ("fp16", "bf16")
    forward = [_general(dtype, size) for dtype in dtypes for size in GENERAL_HEADS]
    for dtype in halves:
        forward += [Traits(dtype, n, n, "long") for n in (40, 64, 80, 128, 160, 256, 512)]
        forward += [Traits(dtype, n, n, "short") for n in (40, 64, 80, 160)]
        for n in (64, 128, 256):
            forward.append(Traits(dtype, n, n, "long", options="any"))
            forward.append(Traits(dtype, n, n, "few", folded=True))
            forward.append(Traits(dtype, n, n, "few", "keys", folded=True))
    for dtype in dtypes:
        for size, mask_dtype in itertools.product((64, 128, 256), ("u8", dtype)):
            forward.append(Traits(dtype, size, size, "masked", "full", mask_dtype))
    forward += [Traits("fp32", n, n, "long") for n in (64, 128, 512)]

    found: list[Variant | Helper] = [forward_variant(capability, traits) for traits in forward]
    for dtype in dtypes:
        found += _passes(capability, _general(dtype, 512), PASSES)
        dependent = int(capability >= HOPPER)
        found += [Helper("combine", dtype, dependent, most) for most in (FEW_SPLITS, MAX_SPLITS)]
        found.append(Helper("add_parts", dtype))
    for dtype, n, options in itertools.product(halves, (64, 128), ("none", "any")):
        found += _passes(capability, Traits(dtype, n, n, "long", options=options), PASSES[:2])
    return list(dict.fromkeys(found))


# Decoding plans again at each step, since its keys grow.
@cache
def forward_variant(capability: int, traits: Traits) -> Variant:
    variant = _variant(capability, "folded" if traits.folded else "forward", traits)
    return variant._replace(dependent=int(capability >= HOPPER))


def _passes(capability: int, traits: Traits, names: Iterable[str]) -> tuple[Variant, ...]:
    return tuple(_variant(capability, name, traits) for name in names)


def _variant(capability: int, kernel: str, t: Traits) -> Variant:
    look_up = partial(tile_for, capability, kernel, t.dtype, t.kind)
    widest, tile = look_up(max(t.size, t.value_size))
    # In chunks, a narrower head costs less without being declared. A bundle's variants are square.
    square = tile.chunk or t.kind == "general"
    head, value_head = (widest if square else look_up(size)[0] for size in (t.size, t.value_size))
    return Variant(
        kernel, t.dtype, head, value_head, t.mask, t.mask_dtype, t.align, t.options, *tile
    )


def _general(dtype: str, size: int) -> Traits:
    return Traits(dtype, size, size, "general", "any", "u8", ITEM_BYTES[dtype], "any")


def _traits(p: Problem, strides: Iterable[Strides], forward: bool) -> list[Traits]:
    dtype, size = DTYPES[p.dtype], max(p.head_dim, p.value_dim)
    general = _general(dtype, size)
    group = p.heads // p.kv_heads
    folded = forward and p.q_len <= _FEW_QUERIES
    mask, align = _mask_mode(p, group > 1 and (folded or not forward)), _alignment(p, strides)
    if mask is None or align is None:
        return [general]
    kind = "long" if mask in ("none", "keys") else "masked"
    if align < 16:
        kind = "unaligned"
    elif folded and p.q_len * group <= _FEW_QUERIES:
        kind = "few"
    elif forward and p.kv_len <= _FEW_KEYS and mask in ("none", "keys"):
        kind = "short"
    folded = kind == "few" or (folded and group > 1)
    options = "_".join(name for name in OPTIONS if getattr(p, name)) or "none"
    mask_dtype = MASK_DTYPES[p.mask_dtype or torch.bool]
    best = Traits(dtype, p.head_dim, p.value_dim, kind, mask, mask_dtype, align, options, folded)
    found = [best]
    if align == 16 and (mask == "none" or (options == "none" and p.mask_strides[3] == 1)):
        # What a bundle is likelier to hold.
        usual = ("long", "none") if mask == "none" else ("masked", "full")
        either = "none" if options == "none" else "any"
        for head in (size, max(64, 1 << (size - 1).bit_length())):
            found.append(Traits(dtype, head, head, *usual, mask_dtype, options=either))
    return [*found, general]


def _alignment(p: Problem, strides: Iterable[Strides]) -> int | None:
    """The variant's `align`, or None for rows that are not dense or are too far apart."""
    steps = p.head_dim | p.value_dim
    for batch, head, row, column in strides:
        if column != 1 or row > _MAX_ROW_STRIDE:
            return None
        steps |= batch | head | row
    return min(16, (steps & -steps) * p.dtype.itemsize) if p.aligned else p.dtype.itemsize


def _mask_mode(p: Problem, grouped: bool) -> str | None:
    """How a tuned variant would read the mask, if one can. If `grouped`, several heads at once."""
    # Unless something is added to the scores, the maximum is taken before they are scaled.
    if p.mask_dtype in (None, torch.bool) and not 1e-30 < p.scale < 1e30:
        return None
    if p.mask_dtype is None:
        return "none"
    _, head, row, column = p.mask_strides
    if column == 0 or max(row, p.kv_len) > _MAX_ROW_STRIDE:
        return None
    if row == 0 and column == 1 and not (grouped and head):
        return "keys"
    # Rows that are not aligned load so slowly that a copy pays, even for a mask that is read once.
    # One whose rows overlap, as a view of relative positions does, would grow by the copy.
    copied = column != 1 or (p.q_len > _FEW_QUERIES and row >= p.kv_len)
    return "full16" if copied or is_mask_aligned(p) else "full"
