"""Which calls the backward takes, with which tiling, and how it divides their work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from opbuild.ops.attention.hopper.backward.tiling import ROWS, Launch, Tiling, head_blocks
from opbuild.ops.attention.hopper.tensor_maps import addressable
from opbuild.ops.attention.protocol import UNBOUNDED, Backward, Problem
from opbuild.ops.divisor import ceil_div

_BYTES_PER_MICROSECOND = 3.5e6
_KERNEL_MICROSECONDS = 2.0
# How much of L2 is still there when an owner comes back to its tiles.
_REUSED_BYTES = 12e6
# Partial results may take this much, or as much as dQ does in fp32.
_PARTIAL_BYTES = 128 << 20
# A deterministic call is left to Triton where owning dQ would take this many times as long.
_DETERMINISM_COSTS_AT_MOST = 2.5


def tiling_for(width: int) -> Tiling:
    """The fastest of those measured at this head size that registers and shared memory allow."""
    if width > 96:
        wide = Tiling(width, 208, 72, 24, pass_width=64, stages=2, key_stages=1, stagger=True)
        return replace(wide, slots=1, outboxes=1, parted=True) if width > 128 else wide
    narrow = Tiling(width, 200, 80, 32, pass_width=width)
    if width > 64:
        return replace(narrow, stages=2, outboxes=1, panel=32)
    return replace(narrow, slots=3, held=True)


def choose(backward: Backward, multiprocessors: int) -> Launch | None:
    """The launch for a problem, or None for one that these kernels leave to others."""
    if not _supported(backward):
        return None
    p = backward.problem
    found = sorted(
        options(p, tiling_for(max(p.head_dim, p.value_dim)), multiprocessors),
        key=lambda option: option[0],
    )
    if not backward.deterministic:
        return found[0][1]
    limit = _DETERMINISM_COSTS_AT_MOST * found[0][0]
    return next((launch for time, launch in found if launch.owned and time <= limit), None)


def divisions(p: Problem, tiling: Tiling) -> tuple[Launch, Launch]:
    """The work in whole units: first where workers own dQ, and then where they share it."""
    owned = Launch(tiling, True, 1, ceil_div(p.kv_len, tiling.keys), p.batch * p.kv_heads)
    left, right = p.band
    unit_blocks = 2 if left >= p.q_len and right < UNBOUNDED and not p.packed else 1
    head_units = ceil_div(head_blocks(p, tiling.keys), unit_blocks)
    heads = p.kv_heads * (1 if p.packed else p.batch)
    return owned, Launch(tiling, False, head_units, unit_blocks, heads * head_units)


def options(p: Problem, tiling: Tiling, workers: int) -> Iterator[tuple[float, Launch]]:
    """Each way to divide the work, with an estimate of its microseconds."""
    steps = _steps(p, tiling.keys)
    room = max(_PARTIAL_BYTES, 4 * _queries(p) * tiling.width)
    for whole in divisions(p, tiling):
        yield _time(p, whole, workers, steps), whole
        # The last wave; or, where lengths are unknown, whatever may still run at the end.
        rest = min(whole.units, workers) if p.packed else whole.units % workers
        most = min(ceil_div(p.q_len, ROWS), max(8, workers // rest)) if rest else 1
        for parts in range(2, most + 1):
            launch = replace(whole, split_units=rest, parts=parts)
            if launch.partial_bytes <= room:
                yield _time(p, launch, workers, steps), launch


def _time(p: Problem, launch: Launch, workers: int, steps: float) -> float:
    """Microseconds for the busiest worker and the passes, fitted to measurements."""
    tiling = launch.tiling
    mean = _queries(p) / (p.batch * p.heads * p.q_len)

    def share(parts: int) -> float:
        step = _step(p, launch, min(workers, launch.shares), mean * p.q_len / parts)
        return launch.unit_blocks * step * (steps / parts + 0.5 * (parts > 1) + 1.5)

    wholes, pieces = launch.units - launch.split_units, launch.split_units * launch.parts
    if p.packed:
        # Shares are shorter than the longest sequence's, and half of one is left over at the end.
        fill = (1 + mean) / 2 * (mean if launch.owned else 1)
        busy = fill * (wholes * share(1) + pieces * share(launch.parts)) / workers
        time = max(busy + share(launch.parts) / 2, share(1 if wholes else launch.parts))
    else:
        time = ceil_div(wholes, workers) * share(1)
        time += ceil_div(pieces, workers) * share(launch.parts)
    # Shared sums are cleared, read and rounded: 10 bytes for each element.
    moved = 2 * launch.partial_bytes + (0 if launch.owned else 10 * _queries(p) * tiling.width)
    return time + moved / _BYTES_PER_MICROSECOND + _KERNEL_MICROSECONDS * bool(moved)


def _step(p: Problem, launch: Launch, workers: int, rows: float) -> float:
    """Microseconds for one tile and one block, where a share has `rows` queries of each head."""
    tiling = launch.tiling
    step = (max(tiling.width, 40) + 12) / (84 if tiling.parted else 73)
    if not launch.owned or launch.unit_blocks == 1:
        return step
    # No other worker brings an owner's tiles into L2. Q, dO and the sums take 8 bytes an element
    # there, and a miss moves 12. Each pass over dQ also waits for its sums.
    elements = workers * tiling.width
    missed = 1 - _REUSED_BYTES / (8 * elements * rows * (p.heads // p.kv_heads))
    waits = 1.5 if tiling.pass_width < tiling.width else 1.05
    return max(step * waits, missed * 12 * ROWS * elements / _BYTES_PER_MICROSECOND)


def _queries(p: Problem) -> int:
    return p.heads * (p.packed[0] if p.packed else p.batch * p.q_len)


def _steps(p: Problem, keys: int) -> float:
    """How many tiles of queries see a block of keys, on average."""
    left, right = p.band
    samples = [(i + 0.5) * p.kv_len / 16 - p.shift for i in range(16)]
    seen = (min(key + keys / 2 + left, p.q_len) - max(key - keys / 2 - right, 0) for key in samples)
    return p.heads // p.kv_heads * sum(ceil_div(max(int(n), 0), ROWS) for n in seen) / 16


def _supported(backward: Backward) -> bool:
    p = backward.problem
    queries, keys = p.packed or (p.q_len, p.kv_len)
    return (
        p.dtype in (torch.float16, torch.bfloat16)
        and all(size % 8 == 0 and size <= 256 for size in (p.head_dim, p.value_dim))
        and (p.mask_dtype is None or _masks_keys_of_key_heads(p))
        # A bias such as finfo.min leaves lse no digits for a row's sum, which Triton takes anew.
        # float16's lowest number is small enough.
        and (p.mask_dtype in (None, torch.bool) or p.mask_dtype == p.dtype == torch.float16)
        and backward.d_mask_strides is None
        and p.aligned
        and 1e-20 < p.scale < 1e20
        and max(queries, keys) < 2**27
        and p.batch * p.heads * (ceil_div(max(p.q_len, p.kv_len), ROWS) + 1) < 2**27
        and addressable(p.q_strides, queries)
        and addressable(p.k_strides, keys)
        and addressable(p.v_strides, keys)
    )


def _masks_keys_of_key_heads(p: Problem) -> bool:
    return p.masks_keys and (p.mask_strides[1] == 0 or p.heads == p.kv_heads)
