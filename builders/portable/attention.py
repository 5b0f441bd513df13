"""Attention for an accelerator that brings no kernels of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opbuild.authoring.builder import OpBuilder

if TYPE_CHECKING:
    from opbuild.ops.attention import Attention


class AttentionBuilder(OpBuilder):
    """Attention in plain PyTorch. It compiles nothing and runs on any device."""

    NAME = "attention"

    def bind(self) -> Attention:
        from opbuild.ops.attention import Attention
        from opbuild.ops.attention.reference import ReferenceKernels

        return Attention("portable", ReferenceKernels())
