"""The transformer op on any NVIDIA GPU: cuBLAS and a fused pass, or Hopper's grouped GEMM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.ops.gpu import gpu_of
from opbuild.ops.transformer.cuda import launchers
from opbuild.ops.transformer.hopper.grouped import GroupedGemms
from opbuild.ops.transformer.layers import Linear, Norm
from opbuild.ops.transformer.modulation.launch import ModulationGemms
from opbuild.ops.transformer.native import Gemms, NativeKernels, multiply

Build = Callable[..., Any]


class _Route(Enum):
    GROUPED = auto()
    GROUPED_THEN_HEADS = auto()
    CUBLAS = auto()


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

    def _run_gemms(self, routes: dict[bool, list[_Route]], layers: list[Linear]) -> list[Linear]:
        """`routes` remembers them with Hopper's kernels on, and off."""
        if not layers:
            return []
        if (hopper := gpu_of(layers[0].x.device).is_hopper) not in routes:
            routes[hopper] = [self._route(layer) for layer in layers]
        ours, left = [], []
        for layer, route in zip(layers, routes[hopper], strict=True):
            if route is _Route.GROUPED:
                ours.append(layer)
            elif route is _Route.GROUPED_THEN_HEADS:
                assert layer.out is not None
                ours.append(layer._replace(norm=None, rotary=None))
                left.append(layer._replace(x=layer.out, weight=None, bias=None, tail=None))
            elif (rest := multiply(layer, _torch.addmm_gelu)) is not None:
                left.append(rest)
        self.gemms.run(ours)
        return left

    def _route(self, layer: Linear) -> _Route:
        if self.gemms.takes(layer):
            return _Route.GROUPED
        if layer.has_heads and self.gemms.takes(layer._replace(norm=None, rotary=None)):
            return _Route.GROUPED_THEN_HEADS
        return _Route.CUBLAS

    def modulations(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> list[Tensor]:
        outs = self.modulation_gemms.run(x, weights, biases)
        return super().modulations(x, weights, biases) if outs is None else outs
