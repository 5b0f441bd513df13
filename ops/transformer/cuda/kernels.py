"""The transformer op on any NVIDIA GPU: cuBLAS and a fused pass, or Hopper's grouped GEMM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.ops.transformer.cuda import launchers
from opbuild.ops.transformer.hopper.grouped import GroupedGemms
from opbuild.ops.transformer.layers import Linear, Norm
from opbuild.ops.transformer.modulation.launch import ModulationGemms
from opbuild.ops.transformer.native import NativeKernels, multiply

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

    def run_gemms(self, layers: list[Linear]) -> list[Linear]:
        ours, left = list[Linear](), list[Linear]()
        for layer in layers:
            if self.gemms.takes(layer):
                ours.append(layer)
            elif layer.has_heads and self.gemms.takes(
                bare := layer._replace(norm=None, rotary=None)
            ):
                ours.append(bare)
                left.append(layer._replace(x=layer.out, weight=None, bias=None, tail=None))
            elif (rest := multiply(layer, _torch.addmm_gelu)) is not None:
                left.append(rest)
        self.gemms.run(ours)
        return left

    def modulations(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> list[Tensor]:
        outs = self.modulation_gemms.run(x, weights, biases)
        return super().modulations(x, weights, biases) if outs is None else outs
