"""The spatial op on the CPU."""

from __future__ import annotations

import dataclasses
import platform
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.builder import TorchCPUOpBuilder
from opbuild.jit.targets import cpu_features
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.jit.spec import BuildSpec
    from opbuild.ops.spatial import SpatialInference

_AVX2 = ("avx2", "fma", "f16c")


class SpatialInferenceBuilder(TorchCPUOpBuilder):
    """Norms and element-wise work in C++: a variant for each dtype, with and without AVX2."""

    NAME = "spatial_inference"

    def sources(self) -> list[Path]:
        return [op_source("spatial/cpu/spatial.cpp")]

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

    def bind(self) -> SpatialInference:
        from opbuild.ops.spatial import SpatialInference
        from opbuild.ops.spatial.native import NativeKernels

        return SpatialInference("cpu", NativeKernels(partial(self.kernels, USE_AVX2=_has_avx2())))


def _has_avx2() -> int:
    return int(cpu_features() >= set(_AVX2))
