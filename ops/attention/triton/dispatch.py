"""The Triton back end: builds the best variant that can be had for a call, and prepares it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch

from opbuild.errors import NotPrebuiltError, UnsupportedError
from opbuild.ops.attention.protocol import UNBOUNDED, Backward, Kernel, Problem
from opbuild.ops.attention.triton import arguments, backward, choice, forward
from opbuild.ops.attention.triton.arguments import Build
from opbuild.ops.attention.triton.variants import DTYPES, Helper, Variant
from opbuild.ops.gpu import Gpu, gpu_of

if TYPE_CHECKING:
    from opbuild.jit.triton.launch import CompiledKernel

T = TypeVar("T")


class TritonKernels:
    """`build` finds or builds a variant for a capability. `run_all` is a parallel `map`."""

    def __init__(
        self,
        build: Callable[[int, Variant | Helper], CompiledKernel],
        gpu: Callable[[torch.device], Gpu] = gpu_of,
        run_all: Callable[[Build, Sequence[Variant]], object] = map,
    ) -> None:
        self._gpu, self._build, self._run_all = gpu, build, run_all
        self._absent: set[tuple[int, object]] = set()

    def plan(self, problem: Problem) -> Kernel | None:
        gpu = self._gpu(problem.device)
        if not _in_reach(problem, gpu):
            return None
        build = partial(self._build, gpu.capability)
        return self._first_that_runs(
            gpu,
            choice.candidates(problem, gpu.capability),
            lambda variant: forward.prepare(problem, variant, build, gpu.multiprocessors),
        )

    plan_forward = plan

    def plan_backward(self, request: Backward) -> Kernel | None:
        gpu = self._gpu(request.problem.device)
        if not _in_reach(request.problem, gpu):
            return None
        build = partial(self._build, gpu.capability)

        def prepare(passes: tuple[Variant, ...]) -> Kernel:
            self._run_all(build, passes)
            return backward.prepare(request, passes, build, gpu.multiprocessors)

        choices = choice.backward_candidates(request, gpu.capability)
        return self._first_that_runs(gpu, choices, prepare)

    def build_jobs(
        self, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> list[Callable[[], object]]:
        capability = self._gpu(device).capability
        if capability < choice.OLDEST or head_dim * dtype.itemsize % 16:
            return []

        def build(variant: Variant) -> None:
            with contextlib.suppress(NotPrebuiltError):
                self._build(capability, variant)

        kinds = [choice.Traits(DTYPES[dtype], head_dim, head_dim, k) for k in ("long", "short")]
        return [partial(build, v) for v in {choice.forward_variant(capability, t) for t in kinds}]

    def _first_that_runs(
        self, gpu: Gpu, choices: Sequence[T], prepare: Callable[[T], Kernel]
    ) -> Kernel:
        *tuned, general = choices
        for each in tuned:
            if (gpu.capability, each) not in self._absent:
                try:
                    return prepare(each)
                except (NotPrebuiltError, UnsupportedError):
                    # It is in no bundle, or takes more shared memory than this GPU has.
                    self._absent.add((gpu.capability, each))
        return prepare(general)


def _in_reach(p: Problem, gpu: Gpu) -> bool:
    """Whether the GPU is new enough, and positions and program numbers fit 32 bits."""
    batch, q_len, kv_len = arguments.extents(p)
    rows = batch * p.heads * max(q_len + p.batch * bool(p.packed), 16)
    return gpu.capability >= choice.OLDEST and max(rows // 2, q_len, kv_len) < UNBOUNDED - 1024
