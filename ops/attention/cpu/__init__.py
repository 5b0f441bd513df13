"""Attention in C++ for the CPU: one source, built once for each instruction set."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from opbuild.ops.attention.protocol import Kernel, Problem

__all__ = ["CpuKernels"]


class CpuKernels:
    """Serves every problem with the `attend` function of one build of attention.cpp."""

    def __init__(self, instruction_set: str, attend: Callable[..., None]) -> None:
        self._name = f"cpu/{instruction_set}"
        self._attend = attend

    def plan(self, problem: Problem) -> Kernel:
        return Kernel(self._name, partial(self._attend, problem.causal, problem.scale))
