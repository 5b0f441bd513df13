"""A problem's arguments for the three kernels, packed once, and the function that launches them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any, cast

from opbuild.cuda.launch import LATE, TensorMap
from opbuild.ops.attention.hopper.backward.tiling import ROWS, Launch, head_tiles
from opbuild.ops.attention.hopper.tensor_maps import map_of
from opbuild.ops.attention.protocol import Backward, BackwardTensors, Problem, Strides
from opbuild.ops.divisor import ceil_div, divisor
from opbuild.ops.pointers import address

Start = Callable[..., None]


def bind(module: Any, backward: Backward, launch: Launch, workers: int) -> Start:
    """`Kernel.run` for a problem, on the variant that `module` holds."""
    p, tiling = backward.problem, launch.tiling
    private_tiles = workers * (p.heads // p.kv_heads) * head_tiles(p)
    private_sums = launch.owned and private_tiles < _tiles(p)
    summed_tiles = private_tiles if private_sums else _tiles(p)
    if launch.owned and launch.unit_blocks == 1:
        summed_tiles = 0
    scratch_sizes = (
        4,
        _tiles(p) * module.constants["kStatisticsBytes"],
        _mask_blocks(p, launch) * tiling.keys // 8,
        summed_tiles * ROWS * tiling.width * 4,
        launch.partial_bytes,
    )
    *offsets, scratch_bytes = accumulate((256 * ceil_div(n, 256) for n in scratch_sizes), initial=0)
    maps = _maps(backward, launch)
    prepare, finish = _prepare(module, backward, launch), _finish(module, backward, launch)
    main = module.backward_kernel.configure(
        workers, module.constants["kThreads"], module.constants["kSharedBytes"], dependent=True
    ).bind(p.device, maps | _main_arguments(p, launch, private_sums))

    def run(t: BackwardTensors) -> None:
        # Scratch is a call's own, which keeps it apart from other streams and from other graphs.
        scratch = t.q.new_empty(scratch_bytes // p.dtype.itemsize)
        base = scratch.data_ptr()
        taken, statistics, visible, sums, partials = (base + at for at in offsets)
        starts = address(t.extras.cu_seqlens_q), address(t.extras.cu_seqlens_k)
        mask, seed, d_out = address(t.mask), address(t.extras.seed), t.d_out.data_ptr()
        dq, dk, dv = t.dq.data_ptr(), t.dk.data_ptr(), t.dv.data_ptr()
        rows = map(address, (t.extras.lse, t.d_lse, t.delta))
        prepare(*starts, t.out.data_ptr(), d_out, *rows, statistics, sums, visible, taken, mask)
        tensors = t.q.data_ptr(), d_out, t.k.data_ptr(), t.v.data_ptr(), dk, dv, dq
        main(*tensors, *starts, statistics, sums, partials, visible, taken, mask, seed)
        finish(*starts, dq, dk, dv, sums, partials)

    return run


def _prepare(module: Any, backward: Backward, launch: Launch) -> Start:
    p = backward.problem
    pointers = "lse", "d_lse", "delta", "statistics", "sums", "visible", "taken", "mask"
    arguments = dict.fromkeys(pointers, LATE) | {
        "work": _work(p, launch),
        "out": _rows(p.out_strides, p.value_dim),
        "d_out": _rows(backward.d_out_strides, p.value_dim),
        "mask_strides": _mask_strides(p),
        "scale": p.scale,
        "tile_blocks": _tiles(p),
    }
    grid, threads = _tiles(p) + _mask_blocks(p, launch), module.constants["kPassThreads"]
    launcher = module.prepare_kernel.configure(grid, threads, dependent=True)
    return cast(Start, launcher.bind(p.device, arguments))


def _finish(module: Any, backward: Backward, launch: Launch) -> Start:
    """Its grid is empty where the main kernel leaves nothing in fp32."""
    p = backward.problem
    tiles = 0 if launch.owned else _tiles(p)
    arguments = {
        "work": _work(p, launch),
        "dq": _rows(backward.dq_strides, p.head_dim),
        "dk": _rows(backward.dk_strides, p.head_dim),
        "dv": _rows(backward.dv_strides, p.value_dim),
        "sums": LATE,
        "partials": LATE,
        "scale": p.scale,
        "tile_blocks": tiles,
    }
    keys = launch.split_units * launch.unit_blocks * launch.tiling.keys
    grid = tiles + keys // module.constants["kPartialRows"]
    threads = module.constants["kPassThreads"]
    launcher = module.finish_kernel.configure(grid, threads, dependent=True)
    return cast(Start, launcher.bind(p.device, arguments))


def _maps(backward: Backward, launch: Launch) -> dict[str, TensorMap]:
    p, tiling = backward.problem, launch.tiling
    q_len, kv_len = p.packed or (p.q_len, p.kv_len)
    q, out = ((size, q_len, p.heads) for size in (p.head_dim, p.value_dim))
    k, v = ((size, kv_len, p.kv_heads) for size in (p.head_dim, p.value_dim))
    tile, block, piece = (tiling.panel, ROWS), (tiling.panel, tiling.keys), (64, 16)
    return {
        "q": map_of(p, q, p.q_strides, tile),
        "d_out": map_of(p, out, backward.d_out_strides, tile),
        "k": map_of(p, k, p.k_strides, block),
        "v": map_of(p, v, p.v_strides, block),
        "dk": map_of(p, k, backward.dk_strides, piece),
        "dv": map_of(p, v, backward.dv_strides, piece),
        "dq": map_of(p, q, backward.dq_strides, piece),
    }


def _main_arguments(p: Problem, launch: Launch, private_sums: bool) -> dict[str, Any]:
    pointers = "statistics", "sums", "partials", "visible", "taken", "mask", "seed"
    return dict.fromkeys(pointers, LATE) | {
        "work": _work(p, launch),
        "mask_strides": _mask_strides(p),
        "private_sums": int(private_sums),
        "scale": p.scale,
        "softcap": p.softcap or 0.0,
        "dropout_threshold": p.dropout_threshold,
        "dropout_scale": p.dropout_scale,
    }


def _work(p: Problem, launch: Launch) -> dict[str, Any]:
    """`Work` in work.cuh."""
    q_len, kv_len = p.packed or (p.q_len, p.kv_len)
    left, right = p.band
    return {
        "batch": p.batch,
        "q_len": q_len,
        "kv_len": kv_len,
        "heads": divisor(p.heads),
        "kv_heads": divisor(p.kv_heads),
        "group": p.heads // p.kv_heads,
        "tiles": divisor(head_tiles(p)),
        "units": divisor(launch.head_units),
        "unit_blocks": divisor(launch.unit_blocks),
        "parts": divisor(launch.parts),
        "whole_units": launch.units - launch.split_units,
        "shares": launch.shares,
        "left": left,
        "right": right,
        "lower_right": int(p.lower_right),
        "sliding": int(left < p.q_len),
        "q_starts": LATE,
        "k_starts": LATE,
    }


def _tiles(p: Problem) -> int:
    return head_tiles(p) * p.heads * (1 if p.packed else p.batch)


def _mask_blocks(p: Problem, launch: Launch) -> int:
    return p.batch * p.kv_heads * ceil_div(p.kv_len, launch.tiling.keys) if p.masks_keys else 0


def _rows(strides: Strides, columns: int) -> tuple[Any, ...]:
    """`Rows` in passes.cuh."""
    return LATE, *strides[:3], columns


def _mask_strides(p: Problem) -> tuple[int, int, int]:
    batch, head, _, key = p.mask_strides
    return batch, head, key
