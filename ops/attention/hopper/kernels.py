"""Joins the rules to the compiled variants."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opbuild.ops.attention.hopper.binding import bind
from opbuild.ops.attention.hopper.rules import choose, family, features, takes
from opbuild.ops.attention.hopper.tiling import KEY_MASK, PLAIN, Features, Launch, Tiling
from opbuild.ops.attention.protocol import Kernel, Problem
from opbuild.ops.gpu import gpu_of


class HopperKernels:
    """Attention for compute capability 9.0. `build(**variant)` returns a variant's module."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self._build = build
        self._modules: dict[tuple[Tiling, torch.dtype, Features], Any] = {}

    def plan(self, problem: Problem) -> Kernel | None:
        launch = choose(problem, gpu_of(problem.device).multiprocessors)
        return None if launch is None else self.kernel(problem, launch)

    plan_forward = plan

    def build_jobs(
        self, head_dim: int, dtype: torch.dtype, key_mask: bool = False
    ) -> list[Callable[[], object]]:
        """The builds for every length at this head size, to be run in parallel."""
        if not takes(head_dim, dtype):
            return []
        wanted = KEY_MASK if key_mask else PLAIN
        return [partial(self._module, tiling, dtype, wanted) for tiling in family(head_dim)]

    def kernel(self, problem: Problem, launch: Launch) -> Kernel:
        module = self._module(launch.tiling, problem.dtype, features(problem, launch))
        suffix = "_twins" * launch.twins + "_split" * launch.splits_keys + "_drawn" * launch.draws
        return Kernel(launch.tiling.name + suffix, bind(module, problem, launch))

    def _module(self, tiling: Tiling, dtype: torch.dtype, wanted: Features) -> Any:
        module = self._modules.get((tiling, dtype, wanted))
        if module is None:
            module = self._build(**tiling.variant(dtype == torch.bfloat16, wanted))
            self._modules[tiling, dtype, wanted] = module
        return module
