"""Attention in C++ for the CPU: built once for each instruction set."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from opbuild.ops.attention.protocol import UNBOUNDED, Backward, Kernel, Problem

__all__ = ["CpuKernels"]


class CpuKernels:
    """Serves every problem, with a build of attention.cpp, and one of backward.cpp on demand."""

    def __init__(self, instruction_set: str, forward: Any, backward: Callable[[], Any]) -> None:
        self._name = f"cpu/{instruction_set}"
        self._forward, self._backward = forward, backward

    def plan(self, problem: Problem) -> Kernel:
        return Kernel(self._name, partial(self._forward.attend, problem.causal, problem.scale))

    def plan_forward(self, problem: Problem) -> Kernel:
        attend = partial(self._forward.attend_with_options, problem.scale, _numbers(problem))
        return Kernel(self._name, lambda *tensors: attend(*tensors[:5], *tensors[5]))

    def plan_backward(self, backward: Backward) -> Kernel:
        problem = backward.problem
        run = partial(self._backward().backward, problem.scale, _numbers(problem))
        return Kernel(self._name, lambda t: run(*t[:5], *t.extras, *t[6:]))


def _numbers(p: Problem) -> list[float]:
    left, right = (math.inf if side == UNBOUNDED else side for side in p.band)
    numbers = (p.lower_right, left, right, p.softcap or 0, p.dropout_threshold, p.dropout_scale)
    return [float(number) for number in numbers]
