"""What the builders on spatial/cpu/lanes.h share."""

from __future__ import annotations

import dataclasses
import platform
from typing import TYPE_CHECKING, Any

from opbuild.authoring.builder import TorchCPUOpBuilder
from opbuild.jit.targets import cpu_features

if TYPE_CHECKING:
    from opbuild.jit.spec import BuildSpec

_AVX2 = ("avx2", "fma", "f16c")


class VectorBuilder(TorchCPUOpBuilder):
    """A variant for each dtype, with and without AVX2."""

    def cxx_args(self) -> list[str]:
        # The vectors are written out, and never cross the library's boundary.
        return ["-O2", "-Wno-psabi"]

    def variants(self) -> list[dict[str, int]]:
        from opbuild.ops.spatial.native import VARIANTS

        choices = dict.fromkeys([_has_avx2(), 0, int(platform.machine() == "x86_64")])
        return [{"USE_AVX2": avx2, **dtype} for avx2 in choices for dtype in VARIANTS.values()]

    def spec(self, **variant: int | str) -> BuildSpec:
        spec = super().spec(**variant)
        flags = tuple(f"-m{feature}" for feature in _AVX2 if variant.get("USE_AVX2"))
        return dataclasses.replace(spec, cxx_args=spec.cxx_args + flags)

    def _for_this_cpu(self, **dtype: int) -> Any:
        return self.kernels(USE_AVX2=_has_avx2(), **dtype)


def _has_avx2() -> int:
    return int(cpu_features() >= set(_AVX2))
