"""The transformer op on any NVIDIA GPU: cuBLAS and a fused pass, or Hopper's grouped GEMM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.ops.gpu import gpu_of
from opbuild.ops.transformer.cuda import launchers
from opbuild.ops.transformer.hopper.grouped import GroupedGemms, Routes
from opbuild.ops.transformer.layers import Linear, Norm
from opbuild.ops.transformer.modulation.launch import ModulationGemms
from opbuild.ops.transformer.native import Gemms, NativeKernels, multiply

Build = Callable[..., Any]


class CudaKernels(NativeKernels):
    def __init__(self, build: Build, build_gemms: Build, build_modulations: Build) -> None:
        self.rows = launchers.RowKernels(build)
        self.gemms = GroupedGemms(build_gemms)
        self.modulation_gemms = ModulationGemms(build_modulations)

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        gemms = self.gemms.build_jobs(dtype, device)
        return (
            gemms
            + self.rows.libraries.jobs(dtype)
            + self.modulation_gemms.build_jobs(dtype, device)
        )

    def serves(self, layer: Norm | Linear, width: int) -> bool:
        return launchers.serves(layer, width)

    def run_norms(self, layers: list[Norm]) -> None:
        self.rows.norms(layers)

    def run_epilogues(self, layers: list[Linear]) -> None:
        self.rows.epilogues(layers)

    def plan_gemms(self) -> Gemms:
        return partial(self._run_gemms, {})

    def _run_gemms(self, known: dict[bool, Routes], layers: list[Linear]) -> list[Linear]:
        """`known` remembers the routes with Hopper's kernels on, and off."""
        if not layers:
            return []
        if (hopper := gpu_of(layers[0].x.device).is_hopper) not in known:
            known[hopper] = self.gemms.plan(layers)
        launches, heads_left, declined = known[hopper]
        for launch in launches:
            launch(layers)
        left = [multiply(layers[index], _torch.addmm_gelu) for index in declined]
        for layer in map(layers.__getitem__, heads_left):
            assert layer.out is not None
            left.append(layer._replace(x=layer.out, weight=None, bias=None, tail=None))
        return [layer for layer in left if layer is not None]

    def modulations(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> list[Tensor]:
        outs = self.modulation_gemms.run(x, weights, biases)
        return super().modulations(x, weights, biases) if outs is None else outs
