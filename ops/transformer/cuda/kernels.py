"""The transformer op on any NVIDIA GPU: cuBLAS and a fused pass, or Hopper's grouped GEMM."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opbuild import _torch
from opbuild.ops.transformer.cuda import launchers
from opbuild.ops.transformer.layers import Linear, Norm
from opbuild.ops.transformer.native import NativeKernels, multiply


class CudaKernels(NativeKernels):
    def __init__(self, build: Callable[..., Any]) -> None:
        self.rows = launchers.RowKernels(build)

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        return self.rows.libraries.jobs(dtype)

    def serves(self, layer: Norm | Linear, width: int) -> bool:
        return launchers.serves(layer, width)

    def run_norms(self, layers: list[Norm]) -> None:
        self.rows.norms(layers)

    def run_epilogues(self, layers: list[Linear]) -> None:
        self.rows.epilogues(layers)

    def run_gemms(self, layers: list[Linear]) -> list[Linear]:
        left = [multiply(layer, _torch.addmm_gelu) for layer in layers]
        return [layer for layer in left if layer is not None]
