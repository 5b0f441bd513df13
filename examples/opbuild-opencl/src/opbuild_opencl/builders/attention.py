"""Attention in OpenCL C."""

from __future__ import annotations

from opbuild import OpBuilder
from opbuild.ops.attention import Attention
from opbuild_opencl.attention import DTYPES, AttentionKernels
from opbuild_opencl.compiler import OpenCLCompiler


class AttentionBuilder(OpBuilder):
    """One program for each type, built when a call first needs it."""

    NAME = "attention"

    def sources(self) -> list[str]:
        return ["../attention.cl"]

    def variants(self) -> list[dict[str, int]]:
        return [{"DTYPE": number} for number in DTYPES.values()]

    def compiler(self) -> OpenCLCompiler:
        return OpenCLCompiler()

    def bind(self) -> Attention:
        return Attention("opencl", AttentionKernels(self.kernels), device_type="cpu")
