"""The workspace on the CPU."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.authoring.builder import TorchCPUOpBuilder
from opbuild.ops import op_source

if TYPE_CHECKING:
    from opbuild.ops.workspace import Workspace


class WorkspaceBuilder(TorchCPUOpBuilder):
    """Scratch memory and KV caches for the inference ops."""

    NAME = "workspace"

    def sources(self) -> list[Path]:
        return [op_source("workspace/workspace.cpp")]

    def bind(self) -> Workspace:
        from opbuild.ops.workspace import Workspace

        return Workspace("cpu", self.kernels(), "cpu")
