"""Turns a request for gradients and the variants of its passes into a call that launches them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from opbuild.ops.attention.protocol import Backward, BackwardTensors, Kernel, Problem, Strides
from opbuild.ops.attention.triton import arguments
from opbuild.ops.attention.triton.arguments import Build, result_strides
from opbuild.ops.attention.triton.variants import DTYPES, MERGED_COLUMNS, Helper, Variant
from opbuild.ops.divisor import ceil_div
from opbuild.ops.pointers import address


def prepare(b: Backward, passes: Sequence[Variant], build: Build, multiprocessors: int) -> Kernel:
    """`passes` are the variants for the queries, the keys and, if it is wanted, the bias."""
    p, device = b.problem, b.problem.device
    batch, q_len, kv_len = arguments.extents(p)
    mask_scalars, pad = arguments.prepare_mask(p, passes[0], build)
    stats_len = (q_len // 16 + (p.batch if p.packed else 0) + 1) * 16
    staged = _staged_shape(b)
    d_mask_strides = _dense_strides(staged) if staged else b.d_mask_strides or (0, 0, 0, 0)
    scalars = arguments.scalars(p) | mask_scalars | arguments.strides("d_mask", d_mask_strides)
    scalars |= {"stats_len": stats_len, "has_d_lse": b.d_lse, "has_delta": b.delta}
    for name in ("d_out", "dq", "dk", "dv"):
        scalars |= result_strides(p, name, getattr(b, f"{name}_strides"))

    launches, splits = [], []
    for variant in passes:
        schedule, programs = _grid(p, variant, d_mask_strides)
        splits.append(_splits(p, variant, programs, multiprocessors))
        grid = programs, splits[-1]
        launch = build(variant).prepare(device, grid, **scalars, **schedule, splits=splits[-1])
        launches.append(launch.unchecked)

    gradients = [
        _adder(p, build, b.dq_strides, p.heads, q_len, p.head_dim, splits[0]),
        _adder(p, build, b.dk_strides, p.kv_heads, kv_len, p.head_dim, splits[1]),
        _adder(p, build, b.dv_strides, p.kv_heads, kv_len, p.value_dim, splits[1]),
    ]
    sizes, adders = [size for size, _ in gradients], [add for _, add in gradients]
    *offsets, size = accumulate((batch * p.heads * 3 * stats_len, *sizes), initial=0)

    def run(t: BackwardTensors) -> None:
        mask = t.mask if pad is None or t.mask is None else pad(t.mask)
        scratch = torch.empty(size, dtype=torch.float32, device=device)
        d_mask = scratch.new_empty(staged) if staged else t.d_mask
        stats, *parts = (scratch.data_ptr() + 4 * offset for offset in offsets)
        lse, _, seed, cu_q, cu_k = map(address, t.extras)
        results = t.dq.data_ptr(), t.dk.data_ptr(), t.dv.data_ptr()
        addresses = (
            *map(address, (t.q, t.k, t.v, mask, t.out, t.d_out)), *results, address(d_mask),
            lse, address(t.d_lse), address(t.delta), seed, cu_q, cu_k, stats, *parts,
        )  # fmt: skip
        for launch in launches:
            launch(*addresses)
        for add, *pointers in zip(adders, parts, results, (cu_q, cu_k, cu_k), strict=True):
            if add is not None:
                add(*pointers)
        if staged and d_mask is not None and t.d_mask is not None:
            own = t.d_mask[tuple(slice(None if step else 1) for step in t.d_mask.stride())]
            own.copy_(d_mask.sum_to_size(own.shape))

    split = f"_split{splits[0]}x{splits[1]}" if max(splits) > 1 else ""
    return Kernel(arguments.describe(passes[1]) + split, run)


def _adder(
    p: Problem, build: Build, strides: Strides, heads: int, length: int, width: int, splits: int
) -> tuple[int, Callable[..., None] | None]:
    """The size of one gradient's partial sums, and the launch that adds them, if it is split."""
    if splits == 1:
        return 0, None
    rows = arguments.extents(p)[0] * heads * length
    launch = build(Helper("add_parts", DTYPES[p.dtype])).prepare(
        p.device, (rows, ceil_div(width, MERGED_COLUMNS)), **result_strides(p, "result", strides),
        heads=heads, length=length, width=width, splits=splits, packed=p.batch if p.packed else 0,
    )  # fmt: skip
    return ceil_div(rows * splits * width, 4) * 4, launch.unchecked


def _grid(p: Problem, variant: Variant, d_mask: Sequence[int]) -> tuple[dict[str, int], int]:
    """A pass's schedule, and how many programs it has before any split."""
    _, q_len, kv_len = arguments.extents(p)
    shares = [
        ceil_div(n, variant.columns) if variant.shared else 1 for n in (p.head_dim, p.value_dim)
    ]
    if variant.kernel == "keys":
        schedule = arguments.schedule(p, p.kv_heads, kv_len, variant.block_m, p.heads * p.q_len)
        each = sum(shares) if variant.apart else 1
        return schedule, schedule["pairs"] * schedule["tiles"] * each
    schedule = arguments.schedule(p, p.heads, q_len, variant.block_m, p.kv_heads * p.kv_len)
    if variant.kernel == "queries":
        return schedule, schedule["pairs"] * schedule["tiles"] * shares[0]
    programs = 1
    sizes = p.batch, p.heads, schedule["tiles"], ceil_div(kv_len, variant.block_n)
    for size, step in zip(sizes, d_mask, strict=True):
        programs *= size if step else 1
    return schedule, programs


def _splits(p: Problem, variant: Variant, programs: int, multiprocessors: int) -> int:
    """More than 1 where a pass has few tiles, as in cross-attention or with one key head."""
    reach = variant.block_m + sum(p.band)
    room = multiprocessors * (2 if variant.warps <= 4 else 1) // programs
    if variant.kernel == "keys":
        return arguments.splits(variant, min(p.q_len, reach), p.heads // p.kv_heads, room)
    # With an additive mask, a program needs the sum of each of its queries' weights.
    if variant.kernel == "queries" and p.mask_dtype in (None, torch.bool):
        return arguments.splits(variant, min(p.kv_len, reach), 1, room)
    return 1


def _staged_shape(b: Backward) -> tuple[int, int, int, int] | None:
    """The gradient of a mask over keys or queries alone is first made for each batch and head.

    Summed at once, it would leave the GPU a handful of programs.
    """
    p, steps = b.problem, b.d_mask_strides
    if steps is None or (steps[2] and steps[3]):
        return None
    return p.batch, p.heads, p.q_len if steps[2] else 1, p.kv_len if steps[3] else 1


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    steps = torch.empty(shape, device="meta").stride()
    return tuple(step if size > 1 else 0 for size, step in zip(shape, steps, strict=True))
