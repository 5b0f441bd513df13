"""The CUDA back end: Hopper's kernels where they apply and can be had, and Triton's elsewhere."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch

from opbuild.errors import BuildError
from opbuild.ops.attention.protocol import Kernel, Problem
from opbuild.ops.gpu import HOPPER, Gpu, gpu_of

if TYPE_CHECKING:
    from opbuild.ops.attention.hopper import HopperKernels
    from opbuild.ops.attention.triton.dispatch import TritonKernels

T = TypeVar("T")

_log = logging.getLogger("opbuild.attention")


class CudaKernels:
    def __init__(
        self,
        hopper: HopperKernels,
        triton: TritonKernels,
        gpu: Callable[[torch.device], Gpu] = gpu_of,
    ) -> None:
        self._hopper, self._triton, self._gpu = hopper, triton, gpu
        # By head size and dtype, as a bundle holds them: a machine without nvcc may have some.
        self._unbuildable: set[tuple[int, torch.dtype]] = set()

    def plan(self, problem: Problem) -> Kernel | None:
        kernel = None
        if self._gpu(problem.device).capability == HOPPER:
            family = problem.head_dim, problem.dtype
            kernel = self._if_buildable(family, partial(self._hopper.plan, problem))
        return kernel or self._triton.plan(problem)

    def build_jobs(
        self, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> list[Callable[[], object]]:
        on_hopper = self._gpu(device).capability == HOPPER
        if on_hopper and (jobs := self._hopper.build_jobs(head_dim, dtype)):
            return [partial(self._if_buildable, (head_dim, dtype), job) for job in jobs]
        return self._triton.build_jobs(head_dim, dtype, device)

    def _if_buildable(self, family: tuple[int, torch.dtype], build: Callable[[], T]) -> T | None:
        if family in self._unbuildable:
            return None
        try:
            return build()
        except BuildError as error:
            if not self._unbuildable:
                _log.warning("Attention uses Triton, not its faster kernels for Hopper. %s", error)
            self._unbuildable.add(family)
            return None
