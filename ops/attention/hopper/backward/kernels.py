"""Binds the three kernels to a problem, once, and launches them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.cuda.launch import LATE, TensorMap
from opbuild.ops.attention.hopper.backward.rules import choose
from opbuild.ops.attention.hopper.backward.tiling import ROWS, Launch, ceil_div, runs
from opbuild.ops.attention.protocol import Backward, BackwardTensors, Kernel, Problem, Strides
from opbuild.ops.divisor import divisor
from opbuild.ops.gpu import Gpu, gpu_of

_PASS_THREADS = 256
_PARTIAL_ROWS = 16


class HopperBackwardKernels:
    """For compute capability 9.0. `build(**variant)` returns a variant's module."""

    def __init__(
        self, build: Callable[..., Any], gpu: Callable[[torch.device], Gpu] = gpu_of
    ) -> None:
        self._build, self._gpu = build, gpu

    def plan_backward(self, backward: Backward) -> Kernel | None:
        launch = choose(backward, self._gpu(backward.problem.device).multiprocessors)
        return None if launch is None else self.kernel(backward, launch)

    def kernel(self, backward: Backward, launch: Launch) -> Kernel:
        problem = backward.problem
        workers = min(launch.shares, self._gpu(problem.device).multiprocessors)
        module = self._build(**launch.variant(problem))
        return Kernel(launch.name, _Plan(module, backward, launch, workers).run)


class _Scratch(NamedTuple):
    """Sizes or offsets, in bytes, of the parts of one allocation."""

    taken: int
    statistics: int
    visible: int
    sums: int
    partials: int


class _Plan:
    def __init__(self, module: Any, backward: Backward, launch: Launch, workers: int) -> None:
        self._backward, self._launch = backward, launch
        p, tiling = backward.problem, launch.tiling
        self._tiles = runs(p, 0, ROWS) * p.heads * (1 if p.packed else p.batch)
        self._mask_blocks = p.batch * p.kv_heads * runs(p, 1, tiling.keys) if p.masks_keys else 0
        private_tiles = workers * (p.heads // p.kv_heads) * runs(p, 0, ROWS)
        self._private_sums = launch.owned and private_tiles < self._tiles
        summed = private_tiles if self._private_sums else self._tiles
        if launch.owned and launch.unit_blocks == 1:
            summed = 0
        partials = launch.split_units * launch.parts * launch.unit_blocks
        sizes = _Scratch(
            taken=4,
            statistics=self._tiles * 2 * ROWS * 4,
            visible=self._mask_blocks * tiling.keys // 8,
            sums=summed * ROWS * tiling.width * 4,
            partials=partials * 2 * tiling.keys * tiling.width * 4,
        )
        *offsets, self._bytes = accumulate((256 * ceil_div(n, 256) for n in sizes), initial=0)
        self._offsets = _Scratch(*offsets)
        self._prepare = self._bind_prepare(module.prepare_kernel)
        shared = module.constants["kSharedBytes"]
        main = module.backward_kernel.configure(workers, tiling.threads, shared, dependent=True)
        self._main = main.bind(p.device, self._main_arguments())
        self._finish = self._bind_finish(module.finish_kernel)

    def run(self, t: BackwardTensors) -> None:
        # Scratch of its own keeps a call apart from other streams and from other graphs.
        scratch = t.q.new_empty(self._bytes // 2)
        base = scratch.data_ptr()
        taken, statistics, visible, sums, partials = (base + at for at in self._offsets)
        starts = _address(t.extras.cu_seqlens_q), _address(t.extras.cu_seqlens_k)
        mask, d_out = _address(t.mask), t.d_out.data_ptr()
        dq, dk, dv = t.dq.data_ptr(), t.dk.data_ptr(), t.dv.data_ptr()
        rows = map(_address, (t.extras.lse, t.d_lse, t.delta))
        self._prepare(
            *starts, t.out.data_ptr(), d_out, *rows, statistics, sums, visible, taken, mask
        )
        tensors = t.q.data_ptr(), d_out, t.k.data_ptr(), t.v.data_ptr(), dk, dv, dq
        bases = map(int.__sub__, tensors, self._leads)
        seed = _address(t.extras.seed)
        self._main(*bases, *starts, statistics, sums, partials, visible, taken, mask, seed)
        if self._finish:
            self._finish(*starts, dq, dk, dv, sums, partials)

    def _work(self) -> dict[str, object]:
        p, launch = self._backward.problem, self._launch
        q_len, kv_len = p.packed or (p.q_len, p.kv_len)
        return {
            "batch": p.batch,
            "q_len": q_len,
            "kv_len": kv_len,
            "heads": divisor(p.heads),
            "kv_heads": divisor(p.kv_heads),
            "group": p.heads // p.kv_heads,
            "tiles": divisor(runs(p, 0, ROWS)),
            "units": divisor(launch.head_units),
            "unit_blocks": divisor(launch.unit_blocks),
            "parts": divisor(launch.parts),
            "whole_units": launch.units - launch.split_units,
            "shares": launch.shares,
            "left": p.band[0],
            "right": p.band[1],
            "lower_right": int(p.lower_right),
            "q_starts": LATE,
            "k_starts": LATE,
        }

    def _bind_prepare(self, kernel: Any) -> Callable[..., None]:
        p = self._backward.problem
        pointers = "lse", "d_lse", "delta", "statistics", "sums", "visible", "taken", "mask"
        arguments = dict.fromkeys(pointers, LATE) | {
            "work": self._work(),
            "out": _rows(p.out_strides),
            "d_out": _rows(self._backward.d_out_strides),
            "mask_strides": _mask_strides(p),
            "tile_blocks": self._tiles,
        }
        grid = self._tiles + self._mask_blocks
        return kernel.configure(grid, _PASS_THREADS, dependent=True).bind(p.device, arguments)

    def _main_arguments(self) -> dict[str, object]:
        b, p, tiling = self._backward, self._backward.problem, self._launch.tiling
        queries, keys, piece = (tiling.panel, ROWS), (tiling.panel, tiling.keys), (64, 16)
        maps = {
            "q": _tensor_map(p, 0, p.q_strides, queries),
            "d_out": _tensor_map(p, 0, b.d_out_strides, queries),
            "k": _tensor_map(p, 1, p.k_strides, keys),
            "v": _tensor_map(p, 1, p.v_strides, keys),
            "dk": _tensor_map(p, 1, b.dk_strides, piece),
            "dv": _tensor_map(p, 1, b.dv_strides, piece),
            "dq": _tensor_map(p, 0, b.dq_strides, piece),
        }
        self._leads = [lead for _, lead in maps.values()]
        pointers = "statistics", "sums", "partials", "visible", "taken", "mask", "seed"
        return {
            **{name: tensor_map for name, (tensor_map, _) in maps.items()},
            **dict.fromkeys(pointers, LATE),
            "work": self._work(),
            "mask_strides": _mask_strides(p),
            "private_sums": int(self._private_sums),
            "scale": p.scale,
            "softcap": p.softcap or 0.0,
            "dropout_threshold": p.dropout_threshold,
            "dropout_scale": p.dropout_scale,
        }

    def _bind_finish(self, kernel: Any) -> Callable[..., None] | None:
        b, launch = self._backward, self._launch
        tiles = 0 if launch.owned else self._tiles
        keys = launch.split_units * launch.unit_blocks * launch.tiling.keys
        if not (grid := tiles + keys // _PARTIAL_ROWS):
            return None
        arguments = {
            "work": self._work(),
            "dq": _rows(b.dq_strides),
            "dk": _rows(b.dk_strides),
            "dv": _rows(b.dv_strides),
            "sums": LATE,
            "partials": LATE,
            "scale": b.problem.scale,
            "tile_blocks": tiles,
        }
        return kernel.configure(grid, _PASS_THREADS, dependent=True).bind(
            b.problem.device, arguments
        )


def _tensor_map(
    p: Problem, side: int, strides: Strides, box: tuple[int, int]
) -> tuple[TensorMap, int]:
    """The map of queries (side 0) or keys (side 1), and how many bytes before them it starts."""
    batch, head, row = (2 * stride for stride in strides[:3])
    heads, rows = (p.heads, p.kv_heads)[side], (p.packed or (p.q_len, p.kv_len))[side]
    # Sequence.query in work.cuh explains the packed map.
    last, stride, lead = (rows + 1, row, rows * row) if p.packed else (p.batch, batch, 0)
    sizes, steps = (p.head_dim, rows, heads, last), (row, head, stride)
    swizzle = 2 * box[0]
    return TensorMap(
        LATE, p.dtype, sizes, steps, (*box, 1, 1), swizzle=swizzle, promotion=128
    ), lead


def _rows(strides: Strides) -> tuple[object, ...]:
    return LATE, *strides[:3]


def _mask_strides(p: Problem) -> tuple[int, int, int]:
    batch, head, _, key = p.mask_strides
    return batch, head, key


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
