"""The transformer op on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opbuild.ops.spatial.native import Libraries
from opbuild.ops.transformer.layers import Linear, Norm
from opbuild.ops.transformer.native import NativeKernels


class CpuKernels(NativeKernels):
    def __init__(self, build: Callable[..., Any]) -> None:
        self.libraries = Libraries(build)

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        return self.libraries.jobs(dtype)

    def serves(self, layer: Norm | Linear, width: int) -> bool:
        # A pair that turns must lie in one run of the norm.
        return isinstance(layer, Norm) or layer.norm is None or len(layer.norm) % 2 == 0

    def run_norms(self, layers: list[Norm]) -> None:
        for x, scale, shift, eps, weight, bias, out in layers:
            self.libraries[x.dtype].modulate(x, out, weight, bias, scale, shift, eps)

    def run_epilogues(self, layers: list[Linear]) -> None:
        for layer in layers:
            library, x, out = self.libraries[layer.x.dtype], layer.x, layer.out
            if layer.has_heads:
                library.rms_rotary(x, out, layer.norm, layer.rotary, layer.eps)
            else:
                library.pointwise(x, out, layer.gate, layer.residual, bool(layer.gelu))
