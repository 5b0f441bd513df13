"""DeepCompile's runtime, for any device that has c10 streams and a process group."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.builder import OpBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.deepcompile.front import Handle


class DeepCompileBuilder(OpBuilder):
    """The `torch.ops.dc` ops, in C++ that names no device."""

    NAME = "deepcompile"

    def sources(self) -> list[Path]:
        return [op_source("deepcompile/runtime.cpp")]

    def links_torch(self) -> bool:
        return True

    def cxx_args(self) -> list[str]:
        # The runtime only keeps books, so more optimisation would buy nothing but build time.
        return ["-O1"]

    def bind(self) -> Handle:
        from opbuild.ops.deepcompile.front import load_handle

        return load_handle(self.kernels)
