"""The workspace on CUDA."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.builder import CUDAOpBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.workspace import Workspace


class WorkspaceBuilder(CUDAOpBuilder):
    """Scratch memory and KV caches for the inference ops."""

    NAME = "workspace"

    def sources(self) -> list[Path]:
        return [op_source("workspace/workspace.cu")]

    def bind(self) -> Workspace:
        from opbuild.ops.workspace import Workspace

        return Workspace("cuda", self.kernels(), "cuda")
