"""Turns a problem and a variant of the forward into a call that only has to launch."""

from __future__ import annotations

import torch
from torch import Tensor

from opbuild.ops.attention.protocol import NO_EXTRAS, Extras, Kernel, Problem
from opbuild.ops.attention.triton import arguments
from opbuild.ops.attention.triton.arguments import Build
from opbuild.ops.attention.triton.variants import (
    FEW_SPLITS,
    MAX_SPLITS,
    MERGED_COLUMNS,
    Helper,
    Variant,
)
from opbuild.ops.divisor import ceil_div
from opbuild.ops.pointers import address


def prepare(p: Problem, variant: Variant, build: Build, multiprocessors: int) -> Kernel:
    attend = build(variant)
    batch, q_len, _ = arguments.extents(p)
    fold = p.heads // p.kv_heads if variant.kernel == "folded" else 1
    walked = p.kv_heads * p.kv_len
    schedule = arguments.schedule(p, p.heads // fold, q_len * fold, variant.block_m, walked)
    shares = ceil_div(p.value_dim, variant.columns) if variant.shared else 1
    programs = schedule["pairs"] * schedule["tiles"] * shares
    splits = _splits(p, variant, programs, multiprocessors)
    mask_scalars, pad = arguments.prepare_mask(p, variant, build)
    scalars = arguments.scalars(p) | {"splits": splits, "has_lse": p.lse, "has_sinks": p.sinks}
    launch = attend.prepare(
        p.device, (programs, splits), **scalars, **mask_scalars, **schedule, fold=fold
    ).unchecked
    name, rows, device = arguments.describe(variant), batch * p.heads * q_len, p.device
    merge, size = None, rows * splits * (p.value_dim + 8)
    if splits > 1:
        name += f"_split{splits}"
        wanted = "out_batch out_head out_row heads q_len value_dim splits dropout_scale packed"
        most = FEW_SPLITS if splits <= FEW_SPLITS else MAX_SPLITS
        merge = build(Helper("combine", variant.dtype, variant.dependent, most)).prepare(
            device, (rows, ceil_div(p.value_dim, MERGED_COLUMNS)),
            **{key: scalars[key] for key in (*wanted.split(), "has_lse", "has_sinks")},
            unit=1.0 if variant.natural else p.scale,
        ).unchecked  # fmt: skip

    def run(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        out: Tensor,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        if pad is not None and mask is not None:
            mask = pad(mask)
        more = (0, 0, 0, 0, 0) if extras is NO_EXTRAS else tuple(map(address, extras))
        inputs = q.data_ptr(), k.data_ptr(), v.data_ptr(), address(mask)
        if merge is None:
            launch(*inputs, out.data_ptr(), 0, *more)
        else:
            partial = torch.empty(size, dtype=torch.float32, device=device)
            launch(*inputs, 0, partial.data_ptr(), *more)
            merge(partial.data_ptr(), out.data_ptr(), more[0], more[1], more[3])

    return Kernel(name, run)


def _splits(p: Problem, variant: Variant, programs: int, multiprocessors: int) -> int:
    left, right = p.band
    seen = min(p.kv_len, p.q_len + left + right, p.kv_len if p.lower_right else p.q_len + right)
    # Two small programs share a multiprocessor. In decoding, one keeps its loads going well enough.
    few = variant.block_m <= 16 and 4 * programs < 3 * multiprocessors
    together = 2 if few or (variant.warps == 4 and not variant.columns) else 1
    return arguments.splits(variant, seen, 1, together * multiprocessors // programs)
