"""Launches the Hopper convolution, and the kernel that orders its weights."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

from opbuild.cuda.launch import LATE, TensorMap
from opbuild.ops.divisor import ceil_div, divisor
from opbuild.ops.gpu import gpu_of
from opbuild.ops.library import Call
from opbuild.ops.pointers import address
from opbuild.ops.spatial.layout import rows
from opbuild.ops.spatial.native import VARIANTS
from opbuild.ops.video import layout
from opbuild.ops.video.hopper import tiles
from opbuild.ops.video.hopper.tiles import Tile

_ROW_BYTES = 64
_PACK_THREADS, _THREADS = 256, 384


class _Problem(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    weight_shape: tuple[int, ...]
    past: int
    upsample: bool


class _Plan(NamedTuple):
    pack: Callable[..., None]
    convolve: Callable[..., None]
    packed_size: int


def serves(dtype: torch.dtype, device: torch.device) -> bool:
    """float32 is multiplied as TF32, and so only where cuDNN may do the same."""
    return gpu_of(device).is_hopper and (dtype != torch.float32 or _allows_tf32())


def _allows_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.enabled and cudnn.conv.fp32_precision == "tf32")


def takes(call: Call) -> bool:
    plain = call.stride == call.time_stride == 1 and call.weight.shape[3] in (1, 3)
    return plain and serves(call.x.dtype, call.x.device)


class HopperConvolutions:
    def __init__(self, build: Callable[..., Any]) -> None:
        self._build = build
        self._module = cache(self._load)
        self._plan = lru_cache(1024)(self._bind)

    def build_jobs(
        self, dtype: torch.dtype, outputs: Collection[int]
    ) -> list[Callable[[], object]]:
        needed = {tile for count in outputs for tile in tiles.tiles_for(count)}
        return [partial(self._module, dtype, tile) for tile in sorted(needed, reverse=True)]

    def convolve(self, call: Call) -> layout.Convolved:
        """A call with no `gamma` or `input_bias`. `x` is dense, if it has a history to keep."""
        x, weight, past = call.x, rows(call.weight), layout.past(call)
        plan = self._plan(
            _Problem(x.device, x.dtype, x.shape, x.stride(), weight.shape, past, call.upsample)
        )
        packed, results = x.new_empty(plan.packed_size), layout.convolved(call)
        plan.pack(weight.data_ptr(), packed.data_ptr())
        inputs = x.data_ptr(), (call.history if past else x).data_ptr()
        others = packed, call.bias, call.residual, call.next_gamma, *results
        plan.convolve(*inputs, *inputs, *map(address, others))
        return results

    def _load(self, dtype: torch.dtype, tile: Tile) -> Any:
        return self._build(**VARIANTS[dtype], OUTPUTS=tile.outputs, SLICES=tile.slices)

    def _bind(self, problem: _Problem) -> _Plan:
        device, dtype, shape, strides, (outputs, _, times, across, _), past, upsample = problem
        batch, channels, frames, height, width = shape
        corners, processors = 4 if upsample else 1, gpu_of(device).multiprocessors
        tile = tiles.choose(outputs, corners * batch * frames, height, width, processors)
        module, depth = self._module(dtype, tile), _ROW_BYTES // dtype.itemsize
        steps, count = ceil_div(channels, depth), ceil_div(outputs, tile.outputs)
        taps, pairs = (across - upsample) ** 2, tiles.pairs(tile, height, width)

        size = corners * count * tile.outputs * times * taps * steps * depth
        threads = size * dtype.itemsize // layout.PACK_BYTES
        divisors = map(divisor, (taps, times, steps, count))
        pack = module.pack_kernel.configure(
            ceil_div(threads, _PACK_THREADS), _PACK_THREADS, dependent=True
        ).bind(device, (LATE, LATE, outputs, channels, threads, *divisors, upsample))

        def halos(frames: int, strides: tuple[int, ...]) -> TensorMap:
            sizes = channels, width, height, frames, batch
            apart = [strides[axis] * dtype.itemsize for axis in (4, 3, 2, 0)]
            box = depth, 8 * tile.slices + across - 1, 8 + across - 1, 1, 1
            tf32 = dtype == torch.float32
            return TensorMap(
                LATE, dtype, sizes, apart, box, swizzle=_ROW_BYTES, promotion=128, tf32=tf32
            )

        history = layout.strides((batch, channels, past, height, width)) if past else strides
        work = batch * pairs * frames * corners * count
        arguments = {
            "x_map": halos(frames, strides),
            "history_map": halos(past or frames, history),
            "x": (LATE, strides[0], strides[2]),
            "history": (LATE, history[0], history[2]),
            **dict.fromkeys(
                ("weights", "bias", "residual", "gamma", "out", "normed", "kept"), LATE
            ),
            "batches": batch,
            "height": height,
            "width": width,
            "channels": channels,
            "outputs": outputs,
            "past": past,
            "kept_frames": min(times - 1, past + frames),
            "times": times,
            "steps": steps,
            "reach": across // 2,
            "upsample": int(upsample),
            "tiles": divisor(count),
            "columns": divisor(corners * count),
            "frames": divisor(frames),
            "pairs": divisor(pairs),
            "boxes_across": divisor(ceil_div(width, 8 * tile.slices)),
            "work_count": work,
        }
        launch = module.conv_kernel.configure(
            min(work, processors), _THREADS, shared=module.constants["kSharedBytes"], dependent=True
        )
        return _Plan(pack, launch.bind(device, arguments), size)
