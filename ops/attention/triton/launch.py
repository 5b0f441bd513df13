"""Turns a problem and a compiled variant into a call that only has to launch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opbuild.ops.attention.protocol import Kernel, Problem
from opbuild.ops.attention.triton.variants import COMBINED_COLUMNS, Variant

if TYPE_CHECKING:
    from opbuild.jit.triton.launch import CompiledKernel


def programs(problem: Problem, variant: Variant) -> int:
    """How many programs a launch has, when the keys are not split."""
    tiles = -(-problem.q_len // variant.block_m)
    return problem.batch * problem.heads * tiles * -(-problem.value_dim // variant.values)


def prepare(
    problem: Problem,
    variant: Variant,
    attend: CompiledKernel,
    combine: CompiledKernel | None = None,
    splits: int = 1,
) -> Kernel:
    """With `combine`, up to `splits` programs share each query's keys."""
    p = problem
    split_len = -(-p.kv_len // (splits * variant.block_n)) * variant.block_n
    splits = -(-p.kv_len // split_len)
    shared = {
        "out_batch": p.out_strides[0], "out_head": p.out_strides[1], "out_row": p.out_strides[2],
        "heads": p.heads, "q_len": p.q_len, "value_dim": p.value_dim, "splits": splits,
    }  # fmt: skip
    (qb, qh, qr, qc), (kb, kh, kr, kc), (vb, vh, vr, vc) = p.q_strides, p.k_strides, p.v_strides
    mb, mh, mr, mc = p.mask_strides if p.mask_dtype is not None else (0, 0, 0, 1)
    launch = attend.prepare(
        p.device, (programs(p, variant) * splits,), **shared,
        q_batch=qb, q_head=qh, q_row=qr, q_column=qc,
        k_batch=kb, k_head=kh, k_row=kr, k_column=kc,
        v_batch=vb, v_head=vh, v_row=vr, v_column=vc,
        mask_batch=mb, mask_head=mh, mask_row=mr, mask_column=mc,
        group=p.heads // p.kv_heads, kv_len=p.kv_len, head_dim=p.head_dim, scale=p.scale,
        causal=p.causal, mask_bytes=p.mask_dtype.itemsize if p.mask_dtype is not None else 0,
        split_len=split_len,
    ).unchecked  # fmt: skip
    name = f"triton/d{variant.head}_m{variant.block_m}_n{variant.block_n}"
    name += {"none": "", "any": "_general"}.get(variant.mask, f"_{variant.mask}_mask")

    def whole(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor) -> None:
        at = 0 if mask is None else mask.data_ptr()
        launch(q.data_ptr(), k.data_ptr(), v.data_ptr(), at, out.data_ptr(), 0)

    if combine is None or splits == 1:
        return Kernel(name, whole)

    rows = p.batch * p.heads * p.q_len
    unit = math.log2(math.e) * (p.scale if variant.mask == "none" else 1.0)
    grid = (rows, -(-p.value_dim // COMBINED_COLUMNS))
    merge = combine.prepare(p.device, grid, unit=unit, **shared).unchecked
    size, device = rows * splits * (p.value_dim + 8), p.device

    def split(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor) -> None:
        partial = torch.empty(size, dtype=torch.float32, device=device)
        at = 0 if mask is None else mask.data_ptr()
        launch(q.data_ptr(), k.data_ptr(), v.data_ptr(), at, 0, partial.data_ptr())
        merge(partial.data_ptr(), out.data_ptr())

    return Kernel(f"{name}_split{splits}", split)
