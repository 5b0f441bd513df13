"""Joins the rules to the compiled variants."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opbuild.ops.attention.hopper.rules import choose, family, takes
from opbuild.ops.attention.hopper.tiling import Launch, Tiling
from opbuild.ops.attention.protocol import Kernel, Problem
from opbuild.ops.gpu import gpu_of


class HopperKernels:
    """Attention for compute capability 9.0. `build(**variant)` returns a variant's module."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self._build = build
        self._entries: dict[tuple[Tiling, torch.dtype], Callable[..., None]] = {}

    def plan(self, problem: Problem) -> Kernel | None:
        launch = choose(problem, gpu_of(problem.device).multiprocessors)
        return None if launch is None else self.kernel(problem, launch)

    def build_jobs(self, head_dim: int, dtype: torch.dtype) -> list[Callable[[], object]]:
        """Every build that calls with this head size can need, to be run in parallel."""
        if not takes(head_dim, dtype):
            return []
        return [partial(self._entry, tiling, dtype) for tiling in family(head_dim)]

    def kernel(self, problem: Problem, launch: Launch) -> Kernel:
        entry = self._entry(launch.tiling, problem.dtype)
        scale, causal = problem.scale, problem.causal
        workers, shared_tiles = launch.workers, launch.shared_tiles
        size = launch.tiling.scratch_bytes(workers) // problem.dtype.itemsize

        def whole(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor) -> None:
            entry(q, k, v, out, None, scale, causal, workers, shared_tiles)

        def split(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor) -> None:
            # Scratch of its own keeps a call apart from other streams and from other graphs.
            entry(q, k, v, out, q.new_empty(size), scale, causal, workers, shared_tiles)

        if launch.splits_keys:
            return Kernel(f"{launch.tiling.name}_split", split)
        return Kernel(launch.tiling.name, whole)

    def _entry(self, tiling: Tiling, dtype: torch.dtype) -> Callable[..., None]:
        entry = self._entries.get((tiling, dtype))
        if entry is None:
            entry = self._build(**tiling.variant(dtype == torch.bfloat16)).attention
            self._entries[tiling, dtype] = entry
        return entry
