"""The workspace on CUDA."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.nvrtc_builder import NVRTCOpBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.workspace import Workspace


class WorkspaceBuilder(NVRTCOpBuilder):
    """Scratch memory and KV caches for the inference ops."""

    NAME = "workspace"

    def sources(self) -> list[Path]:
        return [op_source("workspace/workspace.cu")]

    def instances(self, **variant: int | str) -> list[str]:
        from opbuild.ops.workspace.cuda import INSTANCES

        return INSTANCES

    def bind(self) -> Workspace:
        from opbuild.ops.workspace import Workspace
        from opbuild.ops.workspace.cuda import CudaKernels

        return Workspace("cuda", CudaKernels(self.kernels()), "cuda")
