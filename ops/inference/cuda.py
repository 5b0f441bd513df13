"""Launches the kernels of inference.cu. A launch is planned once for its layouts, and kept."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opbuild.cuda.launch import LATE
from opbuild.errors import InputError
from opbuild.ops.inference.reference import ReferenceKernels
from opbuild.ops.pointers import address
from opbuild.ops.workspace import cuda as copies
from opbuild.ops.workspace.cuda import PLANS, THREADS, Layout, blocks_for, layout, rows_of

_TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16", torch.float32: "float"}
# With fewer tokens than this, a token is spread over blocks so that decoding fills the GPU.
_FEW_TOKENS = 512
_MAX_SPREAD = 64
_MAX_ROTARY_DIM = 48 * 1024 // 4  # A token's angles lie in shared memory.


def _instance(kernel: str, dtype: torch.dtype, pack: int) -> str:
    return f"{kernel}<{_TYPES[dtype]}, {pack}>"


INSTANCES = copies.INSTANCES + [
    _instance(kernel, dtype, pack)
    for kernel in ("rotate_tokens", "scale_columns")
    for dtype in _TYPES
    for pack in (16 // dtype.itemsize, 1)
]


class CudaKernels(ReferenceKernels):
    def __init__(self, module: Any) -> None:
        self._module = module
        self._copier = copies.Copier(module)
        self._rotation = lru_cache(PLANS)(self._plan_rotation)
        self._scaling = lru_cache(PLANS)(self._plan_scaling)

    def split_heads(
        self, q: Tensor, k: Tensor, v: Tensor, q_out: Tensor, k_out: Tensor, v_out: Tensor
    ) -> None:
        pairs = (q, q_out), (k, k_out), (v, v_out)
        layouts = tuple([(layout(x), layout(out)) for x, out in pairs])
        self._copier.copy(layouts, [x.data_ptr() for pair in pairs for x in pair], 0)

    def rotate_append(
        self,
        qkv: Tensor,
        query: Tensor,
        block: Tensor,
        end: int,
        counter: Tensor | None,
        positions: Tensor | None,
        rotary_dim: int,
        interleaved: bool,
        theta: float,
    ) -> None:
        cache = copies.planes(block, qkv.shape[2], end, counter)
        addresses = qkv.data_ptr(), query.data_ptr(), *cache
        layouts = layout(qkv), layout(query), layout(block)
        places = None if positions is None else layout(positions)
        rotary = rotary_dim, interleaved, theta
        launch = self._rotation(*layouts, places, math.gcd(16, *addresses), *rotary)
        launch(*addresses, end, address(counter), address(positions))

    def _plan_rotation(
        self,
        qkv: Layout,
        query: Layout,
        block: Layout,
        positions: Layout | None,
        aligned: int,
        rotary_dim: int,
        interleaved: bool,
        theta: float,
    ) -> Any:
        _check_rotation(qkv, query, block, positions, rotary_dim)
        (batch, all_heads, tokens, size), _, dtype, device = qkv
        rows, item = [rows_of(x) for x in (qkv, query, block, block)], dtype.itemsize
        run = rotary_dim if interleaved else rotary_dim // 2
        pack = 16 // item if copies.alignment(rows, aligned, size * item, run * item) == 16 else 1
        rotation = {
            **dict(zip(("qkv", "query", "keys", "values"), rows, strict=True)),
            "place": (LATE, tokens, block[0][3], LATE),
            "batch": batch,
            "heads": query[0][1],
            "kv_heads": block[0][2],
            "size": size,
            "rotary_dim": rotary_dim,
            "interleaved": interleaved,
            "log2_step": -2 * math.log2(theta) / rotary_dim if rotary_dim else 0.0,
            "positions": LATE,
            "position_strides": (0, 0) if positions is None else positions[1],
        }
        spread = 1 if batch * tokens >= _FEW_TOKENS else _MAX_SPREAD
        grid = blocks_for(batch * tokens, 1), min(spread, blocks_for(all_heads * size // pack))
        kernel = self._module[_instance("rotate_tokens", dtype, pack)]
        return kernel.configure(grid, THREADS, shared=4 * rotary_dim).bind(device, rotation)

    def dequantize(self, weight: Tensor, absmax: Tensor, out: Tensor) -> None:
        addresses = weight.data_ptr(), absmax.data_ptr(), out.data_ptr()
        wide = 16 // out.itemsize
        aligned = addresses[0] % wide == (addresses[1] | addresses[2]) % 16 == 0
        self._scaling(layout(weight), layout(absmax), aligned)(*addresses)

    def _plan_scaling(self, weight: Layout, absmax: Layout, aligned: bool) -> Any:
        shape, strides, levels, device = weight
        dtype = absmax[2]
        if (shape[1:], levels, device) != (absmax[0], torch.int8, absmax[3]) or dtype not in _TYPES:
            raise InputError("The weight must be int8 [in, out], and absmax must match it.")
        wide = 16 // dtype.itemsize
        pack = wide if aligned and (strides[0] | shape[1]) % wide == 0 else 1
        packs = shape[1] // pack
        kernel = self._module[_instance("scale_columns", dtype, pack)]
        configured = kernel.configure(blocks_for(shape[0] * packs), THREADS)
        return configured.bind(device, LATE, strides[0], LATE, LATE, packs, shape[0] * packs)


def _check_rotation(
    qkv: Layout, query: Layout, block: Layout, positions: Layout | None, rotary_dim: int
) -> None:
    """A traced graph calls the operator without the front's checks."""
    (batch, all_heads, tokens, size), _, dtype, device = qkv
    _, room, kv_heads, _, held_size = block[0]
    if (
        query[0] != (batch, all_heads - 2 * kv_heads, tokens, size)
        or room < batch
        or held_size != size
        or not qkv[2:] == query[2:] == block[2:]
        or dtype not in _TYPES
    ):
        raise InputError("qkv, the queries and the cache block do not match.")
    if all_heads * size >= 2**30:
        raise InputError("A token has 2^30 features or more.")
    if rotary_dim % 2 or not 0 <= rotary_dim <= min(size, _MAX_ROTARY_DIM):
        raise InputError(
            f"rotary_dim must be even, and at most the head size and {_MAX_ROTARY_DIM}."
        )
    if positions and (positions[0], *positions[2:]) != ((batch, tokens), torch.int64, device):
        raise InputError("positions must be int64 [batch, tokens], on the device of qkv.")
