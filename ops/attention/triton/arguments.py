"""What the launches of the forward and the backward share: scalars, grids and the mask."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from opbuild.ops.attention.protocol import UNBOUNDED, Problem, Strides
from opbuild.ops.attention.triton.variants import (
    MASK_DTYPES,
    MAX_SPLITS,
    PADDED_TILE,
    Helper,
    Variant,
)
from opbuild.ops.divisor import ceil_div

if TYPE_CHECKING:
    from opbuild.jit.triton.launch import CompiledKernel

Build = Callable[[Variant | Helper], "CompiledKernel"]

# What the programs that run together may read, and still find it in L2.
_SECTION_BYTES = 16 << 20
# A shorter walk does not pay for the launch that merges it, except with wide heads in float32.
_MIN_SPLIT_LEN = 256


class Mask(NamedTuple):
    """The mask as a kernel gets it."""

    scalars: dict[str, int]
    pad: Callable[[Tensor], Tensor] | None
    """Makes the copy that the kernel reads in its place."""


def strides(name: str, steps: tuple[int, ...]) -> dict[str, int]:
    return dict(zip(_stride_names(name), steps, strict=False))


@cache
def _stride_names(name: str) -> tuple[str, ...]:
    return f"{name}_batch", f"{name}_head", f"{name}_row", f"{name}_column"


def result_strides(p: Problem, name: str, steps: Strides) -> dict[str, int]:
    """A result's rows are dense, and packed sequences all lie in its one batch."""
    return strides(name, (0 if p.packed else steps[0], *steps[1:3]))


def extents(p: Problem) -> tuple[int, int, int]:
    """The batch and the two lengths of the tensors themselves."""
    return (1, *p.packed) if p.packed else (p.batch, p.q_len, p.kv_len)


def scalars(p: Problem) -> dict[str, float]:
    """Those that say what the problem is, but for the mask's."""
    _, q_len, kv_len = extents(p)
    left, right = p.band
    return {
        **strides("q", p.q_strides), **strides("k", p.k_strides), **strides("v", p.v_strides),
        **result_strides(p, "out", p.out_strides),
        "heads": p.heads, "group": p.heads // p.kv_heads, "q_len": q_len, "kv_len": kv_len,
        "head_dim": p.head_dim, "value_dim": p.value_dim, "scale": p.scale,
        "softcap": p.softcap or 0.0, "left": left, "right": right, "lower_right": p.lower_right,
        "packed": p.batch if p.packed else 0, "threshold": p.dropout_threshold,
        "dropout_scale": p.dropout_scale,
    }  # fmt: skip


def schedule(p: Problem, heads: int, rows: int, block: int, walked: int) -> dict[str, int]:
    """The scalars by which a program finds its tile, if each of `heads` has `rows`.

    `walked` is how many rows of the other side, all heads counted, those programs read.
    """
    tiles = rows // block + p.batch if p.packed else ceil_div(rows, block)
    uneven = p.packed is not None or (UNBOUNDED in p.band and p.band != (UNBOUNDED, UNBOUNDED))
    read = walked * (p.head_dim + p.value_dim) * p.dtype.itemsize
    pairs = extents(p)[0] * heads
    section = min(pairs, max(1, _SECTION_BYTES * heads // read)) if uneven else 1
    return {"pairs": pairs, "tiles": tiles, "section": ceil_div(pairs, ceil_div(pairs, section))}


def splits(variant: Variant, seen: int, heads: int, room: int) -> int:
    """How many programs, at most `room`, should share a walk over `seen` rows of `heads` heads."""
    tiles = ceil_div(seen, variant.block_n)
    shortest = _MIN_SPLIT_LEN if variant.columns else variant.block_n
    if variant.columns and variant.block_m <= 16:  # Decoding has little to merge.
        shortest //= 2
    wanted = max(1, min(MAX_SPLITS, room, tiles, seen * heads // shortest))
    return ceil_div(tiles, ceil_div(tiles, wanted))


def is_mask_aligned(p: Problem) -> bool:
    batch, head, row, column = p.mask_strides
    return p.mask_aligned and column == 1 and (batch | head | row | p.kv_len) % 16 == 0


def prepare_mask(p: Problem, variant: Variant, build: Build) -> Mask:
    dtype, device = p.mask_dtype, p.device
    if dtype is None:
        return Mask({**strides("mask", (0, 0, 0, 1)), "mask_len": 0, "mask_bytes": 0}, None)
    fixed = {"mask_len": p.kv_len, "mask_bytes": dtype.itemsize}
    if variant.mask != "full16" or is_mask_aligned(p):
        return Mask(strides("mask", p.mask_strides) | fixed, None)
    whole = p.batch, p.heads, p.q_len
    batch, heads, q_len = sizes = [n if p.mask_strides[i] else 1 for i, n in enumerate(whole)]
    rows, width = batch * heads * q_len, ceil_div(p.kv_len, 16) * 16
    steps = [math.prod(sizes[i + 1 :]) * width if p.mask_strides[i] else 0 for i in range(3)]
    copy = build(Helper("pad_mask", MASK_DTYPES[dtype])).prepare(
        device, (ceil_div(rows, PADDED_TILE[0]) * ceil_div(width, PADDED_TILE[1]),),
        **strides("mask", p.mask_strides),
        heads=heads, q_len=q_len, kv_len=p.kv_len, rows=rows, width=width,
    ).unchecked  # fmt: skip

    def pad(mask: Tensor) -> Tensor:
        padded = torch.empty(rows * width, dtype=dtype, device=device)
        copy(mask.data_ptr(), padded.data_ptr())
        return padded

    return Mask(strides("mask", (*steps, 1)) | fixed | {"mask_len": width}, pad)


def describe(variant: Variant) -> str:
    name = f"triton/d{max(variant.head, variant.value_head)}_m{variant.block_m}_n{variant.block_n}"
    name += {"none": "", "any": "_general"}.get(variant.mask, f"_{variant.mask}_mask")
    return name if variant.options in ("none", "any") else f"{name}_{variant.options}"
