"""Attention on the CPU, built for the widest vectors that the processor has."""

from __future__ import annotations

import dataclasses
import platform
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.builder import TorchCPUOpBuilder
from opbuild.errors import UnsupportedError
from opbuild.jit.targets import cpu_features
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.jit.spec import BuildSpec
    from opbuild.ops.attention import Attention

# Floats in a vector -> the kernel's name and the CPU features that it is compiled for.
_INSTRUCTION_SETS = {
    16: ("avx512", ("avx512f", "avx512dq", "avx512bw", "avx512vl", "avx2", "fma", "f16c")),
    8: ("avx2", ("avx2", "fma", "f16c")),
    4: ("portable", ()),
}


class AttentionBuilder(TorchCPUOpBuilder):
    """Blocked attention in C++. It has one variant for each instruction set."""

    NAME = "attention"

    def sources(self) -> list[Path]:
        return [op_source("attention/cpu/attention.cpp")]

    def variants(self) -> list[dict[str, int]]:
        x86 = platform.machine() == "x86_64"
        return [{"LANES": n} for n, (_, needs) in _INSTRUCTION_SETS.items() if x86 or not needs]
