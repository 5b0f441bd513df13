"""A problem's arguments for the kernels, packed once, and the function that then launches them."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from opbuild.cuda.launch import LATE
from opbuild.ops.attention.hopper.rules import is_banded, mask_rows, tile_count
from opbuild.ops.attention.hopper.tensor_maps import map_of
from opbuild.ops.attention.hopper.tiling import Launch, Tiling
from opbuild.ops.attention.protocol import NO_EXTRAS, Extras, Problem
from opbuild.ops.divisor import ceil_div, divisor
from opbuild.ops.pointers import address


class _Table(NamedTuple):
    """What a small kernel leaves in scratch memory for the attention kernel, just before it."""

    size: int = 0
    fill: Callable[[Any, Any, int], None] | None = None
    """It takes the mask, the extras and the table's address."""
    batch_stride: int = 0
    head_stride: int = 0


def bind(module: Any, p: Problem, launch: Launch) -> Callable[..., None]:
    """`Kernel.run` for a problem, on the variant that `module` holds."""
    tiling = launch.tiling
    table = _Table()
    if p.packed:
        table = _tile_list(module, p, p.packed, tiling)
    elif p.masks_keys:
        table = _key_tables(module, p, tiling)

    # Scratch is a call's own, which keeps it apart from other streams and from other graphs.
    slots = launch.workers * launch.cluster * 4 * tiling.groups * launch.splits_keys
    flags_at = slots * module.constants["kPartialBytes"]
    table_at = flags_at + 8 * slots + 16 * launch.draws
    scratch_size = ceil_div(table_at + table.size, p.dtype.itemsize)

    plain = not p.options and p.mask_dtype is None
    q_len, kv_len = p.packed or (p.q_len, p.kv_len)
    queries, keys = (p.head_dim, q_len, p.heads), (p.head_dim, kv_len, p.kv_heads)
    maps = {
        "q": map_of(p, queries, p.q_strides, (tiling.panel, tiling.rows)),
        "k": map_of(p, keys, p.k_strides, (tiling.panel, tiling.keys)),
        "v": map_of(p, keys, p.v_strides, (tiling.panel, tiling.keys)),
        "out": map_of(p, queries, p.out_strides, (tiling.panel, 16)),
    }
    pointers = dict.fromkeys(("partials", "flags"), LATE if scratch_size or not plain else None)
    pointers |= dict.fromkeys(("table", "lse", "sinks", "seed"), None if plain else LATE)
    start = module.attention_kernel.configure(
        (launch.cluster, launch.workers),
        128 * (tiling.groups + 1),
        shared=module.constants["kSharedBytes"],
        cluster=launch.cluster,
        dependent=True,
    ).bind(p.device, maps | _numbers(p, launch, table) | pointers)

    def whole(q: Tensor, k: Tensor, v: Tensor, mask: None, out: Tensor) -> None:
        start(q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr())

    def with_scratch(q: Tensor, k: Tensor, v: Tensor, mask: None, out: Tensor) -> None:
        scratch = q.new_empty(scratch_size)
        at = scratch.data_ptr()
        start(q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), at, at + flags_at)

    if plain:
        return with_scratch if scratch_size else whole

    fill = table.fill

    def with_options(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        out: Tensor,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        scratch = q.new_empty(scratch_size) if scratch_size else None
        at = address(scratch)
        if fill is not None:
            fill(mask, extras, at + table_at)
        start(
            q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(),
            at, at + flags_at, at + table_at,
            address(extras.lse), address(extras.sinks), address(extras.seed),
        )  # fmt: skip

    return with_options


def _numbers(p: Problem, launch: Launch, table: _Table) -> dict[str, Any]:
    """The fields of `Params` in layout.cuh that are no addresses."""
    tiling, workers = launch.tiling, launch.workers
    tiles, blocks = tile_count(p, launch.rows), ceil_div(p.kv_len, tiling.keys)
    share, longer_shares = divmod(launch.shared_tiles * blocks, workers)
    (left, right), shift = p.band, 0 if p.packed else p.shift
    q_len, kv_len = p.packed or (p.q_len, p.kv_len)
    in_pairs = is_banded(p) and tiles > max(workers, 2 * (workers - 1))
    return {
        "scale": p.scale * math.log2(math.e),
        "query_count": q_len,
        "key_count": kv_len,
        "banded": int(is_banded(p)),
        "needs_lse": int(p.lse or p.sinks),
        "left": left - shift,
        "right": right + shift,
        "key_blocks": divisor(blocks),
        "tiles_per_head": divisor(ceil_div(p.q_len, launch.rows)),
        "heads": divisor(p.heads),
        "heads_per_key_head": divisor(p.heads // p.kv_heads),
        "tiles": tiles,
        "workers": workers,
        "shared_tiles": launch.shared_tiles,
        "share": share,
        "longer_shares": longer_shares,
        "run": 2 if in_pairs else 1,
        "draws": int(launch.draws),
        "lower_right": int(p.lower_right),
        "table_batch_stride": table.batch_stride,
        "table_head_stride": table.head_stride,
        "cap_scale": p.scale / p.softcap if p.softcap else 0.0,
        "dropout_threshold": p.dropout_threshold,
        "dropout_scale": p.dropout_scale,
        "token": secrets.randbits(64) | 1,
    }


def _key_tables(module: Any, p: Problem, tiling: Tiling) -> _Table:
    assert p.mask_dtype is not None
    batch, heads = mask_rows(p)
    words = 4 * ceil_div((ceil_div(p.kv_len, tiling.keys) + 1) * (tiling.keys + 2), 4)
    batch_stride, head_stride, _, key_stride = p.mask_strides
    layout = LATE, p.mask_dtype.itemsize, heads, batch_stride, head_stride, key_stride, p.kv_len
    start = module.tabulate_keys.configure(
        batch * heads, module.constants["kTableThreads"], dependent=True
    ).bind(p.device, layout, LATE, words)
    return _Table(
        4 * words * batch * heads,
        lambda mask, extras, at: start(mask.data_ptr(), at),
        heads * words if batch > 1 else 0,
        words if heads > 1 else 0,
    )


def _tile_list(module: Any, p: Problem, totals: tuple[int, int], tiling: Tiling) -> _Table:
    capacity = tile_count(p, tiling.rows) // p.heads
    start = module.list_tiles.configure(1, module.constants["kTableThreads"], dependent=True).bind(
        p.device, LATE, LATE, LATE, capacity, p.batch, *totals
    )
    return _Table(
        (capacity + 1) * module.constants["kListedTileBytes"],
        lambda _, extras, at: start(
            extras.cu_seqlens_q.data_ptr(), extras.cu_seqlens_k.data_ptr(), at
        ),
    )
