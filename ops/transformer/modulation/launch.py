"""Launches modulation.cu."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import ceil
from typing import Any

import torch
from torch import Tensor

from opbuild.cuda.launch import LATE
from opbuild.ops.gpu import gpu_of
from opbuild.ops.pointers import address
from opbuild.ops.spatial.layout import rows
from opbuild.ops.spatial.native import Libraries

_OUTPUTS, _ROWS, _SLOTS = 16, 8, 64  # As in modulation.cu.
_MAX_ROWS = 16  # Each 8 rows read the weights again, from L2.
_PACK = 8
_UNUSED = None, None, 2**31 - 1, 0, 0
_AMPERE = 80


def _applies(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype != torch.float32 and gpu_of(device).capability >= _AMPERE


class ModulationGemms:
    def __init__(self, build: Callable[..., Any]) -> None:
        self.libraries = Libraries(build)
        self._bound = lru_cache(256)(self._bind)

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        return self.libraries.jobs(dtype) if _applies(dtype, device) else []

    def run(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> list[Tensor] | None:
        """Each layer's result, as columns of one matrix; None where cuBLAS should make them."""
        count, depth = x.shape
        if not weights or not _applies(x.dtype, x.device) or count > _MAX_ROWS or depth % _PACK:
            return None
        widths = [weight.shape[0] for weight in weights]
        x, out = rows(x), x.new_empty(count, sum(widths))
        operands = [rows(each) for layer in zip(weights, biases, strict=True) for each in layer]
        addresses = list(map(address, operands))
        for at, launch in self._bound(x.dtype, x.device, count, depth, tuple(widths)):
            launch(x.data_ptr(), out.data_ptr(), *addresses[2 * at : 2 * (at + _SLOTS)])
        return list(out.split_with_sizes(widths, 1))

    def _bind(
        self,
        dtype: torch.dtype,
        device: torch.device,
        count: int,
        depth: int,
        widths: tuple[int, ...],
    ) -> list[tuple[int, Any]]:
        """Each launch, after the index of its first layer."""
        module, launches, output = self.libraries[dtype], [], 0
        for at in range(0, len(widths), _SLOTS):
            layers, tiles = list[tuple[object, ...]](), 0
            for width in widths[at : at + _SLOTS]:
                layers.append((LATE, LATE, tiles, output, width))
                tiles, output = tiles + ceil(width / _OUTPUTS), output + width
            layers += [_UNUSED] * (_SLOTS - len(layers))
            grid = module.modulation_kernel.configure(
                tiles * ceil(count / _ROWS), module.constants["kThreads"], dependent=True
            )
            arguments = LATE, LATE, count, depth, sum(widths), {"at": layers}
            launches.append((at, grid.bind(device, *arguments)))
        return launches
