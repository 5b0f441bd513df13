"""The workspace op for an accelerator that brings no kernels of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opbuild.authoring.builder import OpBuilder

if TYPE_CHECKING:
    from opbuild.ops.workspace import Workspace


class WorkspaceBuilder(OpBuilder):
    """The workspace op in plain PyTorch. It compiles nothing and runs on any device."""

    NAME = "workspace"

    def bind(self) -> Workspace:
        from opbuild.ops.workspace import Workspace
        from opbuild.ops.workspace.reference import ReferenceKernels

        return Workspace("portable", ReferenceKernels())
