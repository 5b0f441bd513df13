"""Joins the rules to the compiled variants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opbuild.ops.attention.hopper.backward.binding import bind
from opbuild.ops.attention.hopper.backward.rules import choose
from opbuild.ops.attention.hopper.backward.tiling import Features, Launch, Tiling, variant
from opbuild.ops.attention.protocol import Backward, Kernel
from opbuild.ops.gpu import Gpu, gpu_of


class HopperBackwardKernels:
    """For compute capability 9.0. `build(**variant)` returns a variant's module."""

    def __init__(
        self, build: Callable[..., Any], gpu: Callable[[torch.device], Gpu] = gpu_of
    ) -> None:
        self._build, self._gpu = build, gpu
        self._modules: dict[tuple[Tiling, Features], Any] = {}

    def plan_backward(self, backward: Backward) -> Kernel | None:
        launch = choose(backward, self._gpu(backward.problem.device).multiprocessors)
        return None if launch is None else self.kernel(backward, launch)

    def kernel(self, backward: Backward, launch: Launch) -> Kernel:
        key = launch.tiling, launch.features(backward.problem)
        if key not in self._modules:
            self._modules[key] = self._build(**variant(*key))
        workers = min(launch.shares, self._gpu(backward.problem.device).multiprocessors)
        return Kernel(launch.name, bind(self._modules[key], backward, launch, workers))
