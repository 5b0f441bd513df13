"""Attention on the CPU, built for the widest vectors that the processor has."""

from __future__ import annotations

import dataclasses
import platform
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbuild.authoring.builder import TorchCPUOpBuilder
from opbuild.errors import InputError, UnsupportedError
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
    """Blocked attention in C++. Each instruction set has a forward and a backward variant."""

    NAME = "attention"

    def sources(self) -> list[Path]:
        return [op_source("attention/cpu/attention.cpp")]

    def cxx_args(self) -> list[str]:
        # The hot loops are written out, so what else -O3 does only lengthens the build.
        return ["-O2", "-ftree-vectorize"]

    def variants(self) -> list[dict[str, int]]:
        """This host's variant, then the others that a host of its architecture may need."""
        everywhere = _INSTRUCTION_SETS if platform.machine() == "x86_64" else ()
        forward = [{"LANES": lanes} for lanes in dict.fromkeys([_widest(), *everywhere])]
        return [*forward, *({**variant, "BACKWARD": 1} for variant in forward)]

    def spec(self, **variant: int | str) -> BuildSpec:
        lanes = variant.setdefault("LANES", _widest())
        if not isinstance(lanes, int) or lanes not in _INSTRUCTION_SETS:
            raise InputError(f"attention has no variant LANES={lanes!r}. Use 4, 8 or 16.")
        spec = super().spec(**variant)
        if variant.get("BACKWARD"):
            spec = dataclasses.replace(spec, sources=(op_source("attention/cpu/backward.cpp"),))
        flags = tuple(f"-m{feature}" for feature in _INSTRUCTION_SETS[lanes][1])
        return dataclasses.replace(spec, cxx_args=spec.cxx_args + flags)

    def kernels(self, **variant: int | str) -> Any:
        flags = self.spec(**variant).cxx_args
        missing = [
            f for f in _INSTRUCTION_SETS[16][1] if f"-m{f}" in flags and f not in cpu_features()
        ]
        if missing:
            raise UnsupportedError(
                f"This variant of attention needs {', '.join(missing)}, which this processor "
                "lacks. Call load(), which chooses a variant that runs here."
            )
        return super().kernels(**variant)

    def bind(self) -> Attention:
        from opbuild.ops.attention import Attention
        from opbuild.ops.attention.cpu import CpuKernels

        lanes = _widest()
        backward = cache(partial(self.kernels, LANES=lanes, BACKWARD=1))
        kernels = CpuKernels(_INSTRUCTION_SETS[lanes][0], self.kernels(LANES=lanes), backward)
        return Attention("cpu", kernels, "cpu")


def _widest() -> int:
    return max(n for n, (_, needs) in _INSTRUCTION_SETS.items() if cpu_features() >= set(needs))
