"""Chooses the Triton variant for a problem, and lists the variants that a bundle holds."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch

from opbuild.errors import NotPrebuiltError, UnsupportedError
from opbuild.ops.attention.gpu import Gpu, gpu_of
from opbuild.ops.attention.protocol import Kernel, Problem
from opbuild.ops.attention.triton.launch import prepare, programs
from opbuild.ops.attention.triton.tiles import HALF_HEADS, POWER_HEADS, general_tile, tuned_tile
from opbuild.ops.attention.triton.variants import DTYPES, MASK_DTYPES, MAX_SPLITS, Variant

if TYPE_CHECKING:
    from opbuild.jit.triton_launch import CompiledKernel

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
        if capability < OLDEST:
            return []

        def build(variant: Variant) -> None:
            with contextlib.suppress(NotPrebuiltError):
                self._attend(capability, variant)

        head = _head_for(DTYPES[dtype], head_dim)
        variants = {_tuned(capability, DTYPES[dtype], head, kind) for kind in ("long", "short")}
        return [partial(build, variant) for variant in variants]

    def _prepare(self, problem: Problem, gpu: Gpu, variant: Variant) -> Kernel:
        attend = self._attend(gpu.capability, variant)
        splits = _splits(problem, gpu, variant)
        combine = self._combine(gpu.capability, variant.dtype) if splits > 1 else None
        return prepare(problem, variant, attend, combine, splits)


def candidates(problem: Problem, capability: int) -> list[Variant]:
    """The variants that can take a problem, fastest first. The last one is in every bundle."""
    dtype, size = DTYPES[problem.dtype], max(problem.head_dim, problem.value_dim)
    power = next(head for head in POWER_HEADS if head >= size)
    general = _general(dtype, power)
    mask = _mask_mode(problem)
    if mask is None or not _is_regular(problem):
        return [general]
    head = _head_for(dtype, size)
    mask_dtype = MASK_DTYPES[problem.mask_dtype or torch.bool]
    usual = "long" if mask in ("none", "keys") else "masked"
    kind = usual
    if problem.q_len <= _FEW_QUERIES:
        kind = "few"
    elif problem.kv_len <= _FEW_KEYS:
        kind = "short"
    first = _tuned(capability, dtype, head, kind, mask, mask_dtype)
    if mask != "none":
        # One variant stands in for all that read a boolean mask.
        spare = [_tuned(capability, dtype, power, "masked", "full")] * (mask_dtype == "u8")
        return [first, *spare, general]
    return [first, _tuned(capability, dtype, head, usual), general]


def bundled(capability: int) -> list[Variant]:
    """A general variant for every call, and tuned ones for the common calls."""

    def variants() -> Iterator[Variant]:
        for dtype in DTYPES.values():
            yield from (_general(dtype, head) for head in POWER_HEADS)
        for dtype in ("fp16", "bf16"):
            yield from (_tuned(capability, dtype, head, "long") for head in HALF_HEADS)
            yield from (_tuned(capability, dtype, head, "short") for head in (48, 64, 80, 160))
            yield from (_tuned(capability, dtype, head, "masked", "full") for head in (64, 128))
        yield from (_tuned(capability, "fp32", head, "long") for head in (64, 128, 512))

    return list(dict.fromkeys(variants())) if capability >= OLDEST else []


def _head_for(dtype: str, size: int) -> int:
    return next(head for head in (POWER_HEADS if dtype == "fp32" else HALF_HEADS) if head >= size)


def _general(dtype: str, head: int) -> Variant:
    return Variant(dtype, head, "any", "u8", *general_tile(dtype, head))


def _tuned(
    capability: int, dtype: str, head: int, kind: str, mask: str = "none", mask_dtype: str = "u8"
) -> Variant:
    return Variant(dtype, head, mask, mask_dtype, *tuned_tile(capability, dtype, head, kind))


def _is_regular(p: Problem) -> bool:
    """Whether rows are dense and start at multiples of 16 bytes, as tuned variants assume."""
    step = 16 // p.dtype.itemsize
    if not p.aligned or (p.head_dim | p.value_dim) % step:
        return False
    return all(
        column == 1 and (batch | head | row) % step == 0 and row <= _MAX_ROW_STRIDE
        for batch, head, row, column in (p.q_strides, p.k_strides, p.v_strides, p.out_strides)
    )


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
