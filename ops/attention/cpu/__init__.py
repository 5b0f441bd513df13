"""Attention in C++ for the CPU: one source, built once for each instruction set."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from opbuild.ops.attention.protocol import Kernel, Problem

__all__ = ["CpuKernels"]


class CpuKernels:
    """Serves every problem with one library, which `load` gives on the first call."""

    def __init__(self, name: str, load: Callable[[], Any]) -> None:
        self._name = f"cpu/{name}"
        self._load = load

    def plan(self, problem: Problem) -> Kernel:
        return Kernel(self._name, partial(self._load().attend, problem.causal, problem.scale))
