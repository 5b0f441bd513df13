"""Chooses the Triton variant for a problem, and lists the variants that a bundle holds."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch

from opbuild.errors import NotPrebuiltError, UnsupportedError
from opbuild.ops.attention.protocol import Kernel, Problem
from opbuild.ops.attention.triton.launch import prepare, programs
from opbuild.ops.attention.triton.tiles import GENERAL_HEADS, general_tile, tuned_tile
from opbuild.ops.attention.triton.variants import (
    DTYPES,
    ITEM_BYTES,
    MASK_DTYPES,
    MAX_SPLITS,
    Variant,
)
from opbuild.ops.gpu import Gpu, gpu_of

if TYPE_CHECKING:
    from opbuild.jit.triton.launch import CompiledKernel

OLDEST = 80
# Tuned variants form offsets within a tile, of at most 256 rows, in 32 bits.
_MAX_ROW_STRIDE = 2**31 // 256 - 1024
# Lengths and program numbers are 32 bits in every variant.
_MAX_COUNT = 2**31 - 1024
_FEW_QUERIES = 16
_FEW_KEYS = 256
# A shorter run of keys does not pay for the second launch.
_MIN_SPLIT_LEN = 256


class TritonKernels:
    """The Triton back end. `attend` and `combine` build and load a variant for a capability."""

    def __init__(
        self,
        attend: Callable[[int, Variant], CompiledKernel],
        combine: Callable[[int, str], CompiledKernel],
        gpu: Callable[[torch.device], Gpu] = gpu_of,
    ) -> None:
        self._gpu, self._attend, self._combine = gpu, attend, combine
        self._absent: set[tuple[int, Variant]] = set()

    def plan(self, problem: Problem) -> Kernel | None:
        gpu = self._gpu(problem.device)
        rows = problem.batch * problem.heads * problem.q_len
        if gpu.capability < OLDEST or max(rows * 4, problem.kv_len) > _MAX_COUNT:
            return None
        problem = _fold_groups(problem)
        *tuned, general = candidates(problem, gpu.capability)
        for variant in tuned:
            if (gpu.capability, variant) not in self._absent:
                try:
                    return self._prepare(problem, gpu, variant)
                except (NotPrebuiltError, UnsupportedError):
                    # It is in no bundle, or takes more shared memory than this GPU has.
                    self._absent.add((gpu.capability, variant))
        return self._prepare(problem, gpu, general)

    def build_jobs(
        self, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> list[Callable[[], object]]:
        capability = self._gpu(device).capability
        if capability < OLDEST or head_dim * dtype.itemsize % 16:
            return []

        def build(variant: Variant) -> None:
            with contextlib.suppress(NotPrebuiltError):
                self._attend(capability, variant)

        variants = {_tuned(capability, DTYPES[dtype], head_dim, kind) for kind in ("long", "short")}
        return [partial(build, variant) for variant in variants]

    def _prepare(self, problem: Problem, gpu: Gpu, variant: Variant) -> Kernel:
        attend = self._attend(gpu.capability, variant)
        splits = _splits(problem, gpu, variant)
        combine = self._combine(gpu.capability, variant.dtype) if splits > 1 else None
        return prepare(problem, variant, attend, combine, splits)


def candidates(problem: Problem, capability: int) -> list[Variant]:
    """The variants that can take a problem, fastest first. The last one is in every bundle."""
    dtype, size = DTYPES[problem.dtype], max(problem.head_dim, problem.value_dim)
    general = _general(capability, dtype, size)
    mask, align = _mask_mode(problem), _alignment(problem)
    if mask is None or align is None:
        return [general]
    kind = "long" if mask == "none" else "masked"
    if align < 16:
        kind = "unaligned"
    elif problem.q_len <= _FEW_QUERIES:
        kind = "few"
    elif problem.kv_len <= _FEW_KEYS and mask == "none":
        kind = "short"
    mask_dtype = MASK_DTYPES[problem.mask_dtype or torch.bool]
    found = [_tuned(capability, dtype, size, kind, mask, mask_dtype, align)]
    if align == 16:
        # What a bundle is likelier to hold.
        usual = ("long", "none") if mask == "none" else ("masked", "full")
        for head in (size, max(64, 1 << (size - 1).bit_length())):
            found.append(_tuned(capability, dtype, head, *usual, mask_dtype))
    return [*found, general]


def bundled(capability: int) -> list[Variant]:
    """A general variant for every call, and tuned ones for the common calls."""
    if capability < OLDEST:
        return []
    found = [
        _general(capability, dtype, size) for dtype in DTYPES.values() for size in GENERAL_HEADS
    ]
    for dtype in ("fp16", "bf16"):
        found += [_tuned(capability, dtype, n, "long") for n in (40, 64, 80, 128, 160, 256, 512)]
        found += [_tuned(capability, dtype, n, "short") for n in (40, 64, 80, 160)]
    for dtype in DTYPES.values():
        for size, mask_dtype in itertools.product((64, 128, 256), ("u8", dtype)):
            found.append(_tuned(capability, dtype, size, "masked", "full", mask_dtype))
    found += [_tuned(capability, "fp32", size, "long") for size in (64, 128, 512)]
    return list(dict.fromkeys(found))


def _general(capability: int, dtype: str, size: int) -> Variant:
    head, tile = general_tile(capability, dtype, size)
    return Variant(dtype, head, "any", "u8", ITEM_BYTES[dtype], *tile)


def _tuned(
    capability: int,
    dtype: str,
    size: int,
    kind: str,
    mask: str = "none",
    mask_dtype: str = "u8",
    align: int = 16,
) -> Variant:
    head, tile = tuned_tile(capability, dtype, size, kind)
    return Variant(dtype, head, mask, mask_dtype, align, *tile)


def _alignment(p: Problem) -> int | None:
    """The variant's `align`, or None for rows that are not dense or are too far apart."""
    steps = p.head_dim | p.value_dim
    for batch, head, row, column in (p.q_strides, p.k_strides, p.v_strides, p.out_strides):
        if column != 1 or row > _MAX_ROW_STRIDE:
            return None
        steps |= batch | head | row
    return min(16, (steps & -steps) * p.dtype.itemsize) if p.aligned else p.dtype.itemsize


def _mask_mode(p: Problem) -> str | None:
    """How a tuned variant would read the mask, if one can."""
    if p.mask_dtype is None:
        # These take the maximum before they scale, which needs a scale that keeps the order.
        return "none" if 1e-30 < p.scale < 1e30 else None
    batch, head, row, column = p.mask_strides
    if column != 1 or row > _MAX_ROW_STRIDE:
        return None
    if row == 0:
        return "keys"
    return "full16" if p.mask_aligned and (batch | head | row | p.kv_len) % 16 == 0 else "full"


def _fold_groups(p: Problem) -> Problem:
    """In decoding, take heads that share keys as the rows of one head: keys are read once."""
    group = p.heads // p.kv_heads
    if p.q_len != 1 or group == 1 or p.causal:
        return p

    def fold(strides: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
        return strides[0], strides[1] * group, strides[1], strides[3]

    return dataclasses.replace(
        p,
        heads=p.kv_heads,
        q_len=group,
        q_strides=fold(p.q_strides),
        out_strides=fold(p.out_strides),
        mask_strides=fold(p.mask_strides),
    )


def _splits(problem: Problem, gpu: Gpu, variant: Variant) -> int:
    """How many programs should share a query's keys, so that every multiprocessor has work."""
    if problem.causal:
        return 1
    room = gpu.multiprocessors * (2 if variant.block_m <= _FEW_QUERIES else 1)
    most = min(MAX_SPLITS, problem.kv_len // _MIN_SPLIT_LEN)
    return max(1, min(most, room // programs(problem, variant)))
