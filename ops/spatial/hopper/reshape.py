"""Launches the small kernels of reshape.cu, which come before and after a GEMM."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opbuild.cuda.launch import LATE
from opbuild.ops.pointers import address
from opbuild.ops.spatial.hopper.maps import PACK
from opbuild.ops.spatial.layout import new_image
from opbuild.ops.spatial.native import Libraries

REFITS = {pack: f"spatial::refit<{pack}>" for pack in (1, PACK)}
_THREADS = 256


def _source(x: Tensor) -> tuple[object, ...]:
    return x.shape[2], x.shape[3], x.stride()


class Reshapes:
    def __init__(self, build: Callable[..., Any]) -> None:
        self.libraries = Libraries(build)
        self._bound = lru_cache(1024)(self._bind)

    def add_splits(self, sums: Tensor, out: Tensor) -> Tensor:
        return self._run("add_splits", (sums,), out, out.numel() // 4, sums.shape[0])

    def fold_taps(self, weight: Tensor) -> Tensor:
        outputs, channels = weight.shape[:2]
        out = weight.new_empty(4 * outputs, 2, 2, channels)
        return self._run("fold_taps", (weight,), out, outputs * channels // PACK, outputs, channels)

    def refit(self, x: Tensor, images: int, channels: int) -> Tensor:
        """`x` cut, or filled with zeros, along its first two dimensions."""
        had_images, had_channels, height, width = x.shape
        if (had_images, had_channels) == (images, channels):
            return x
        out, pack = new_image(x, images, channels, height, width), 1 if channels % PACK else PACK
        sizes = _source(x), had_images * height * width, had_channels, channels
        return self._run(REFITS[pack], (x,), out, out.numel() // pack, *sizes)

    def add_taps(self, taps: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
        images, channels, height, width = taps.shape
        out = new_image(taps, images, outputs, height, width)
        sizes = height, width, channels, outputs
        return self._run("add_taps", (taps, bias), out, out.numel(), *sizes)

    def mix(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        outputs, channels = weight.shape[:2]
        out = new_image(x, x.shape[0], outputs, x.shape[2], x.shape[3])
        return self._run("mix", (x, weight, bias), out, out.numel(), _source(x), channels, outputs)

    def _run(
        self, name: str, inputs: tuple[Tensor | None, ...], out: Tensor, count: int, *sizes: object
    ) -> Tensor:
        launch = self._bound(name, out.dtype, out.device, len(inputs) + 1, count, sizes)
        launch(*map(address, inputs), out.data_ptr())
        return out

    def _bind(
        self,
        name: str,
        dtype: torch.dtype,
        device: torch.device,
        pointers: int,
        count: int,
        sizes: tuple[object, ...],
    ) -> Any:
        module = self.libraries[dtype]
        kernel = module[name] if name in REFITS.values() else getattr(module, name)
        grid = kernel.configure(-(-count // _THREADS), _THREADS, dependent=True)
        return grid.bind(device, *[LATE] * pointers, count, *sizes)
