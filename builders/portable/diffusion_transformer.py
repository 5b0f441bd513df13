"""The transformer op for an accelerator that brings no kernels of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opbuild.authoring.builder import OpBuilder

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer


class DiffusionTransformerBuilder(OpBuilder):
    """The pieces of diffusion transformers in plain PyTorch. It compiles nothing."""

    NAME = "diffusion_transformer"

    def bind(self) -> DiffusionTransformer:
        from opbuild.ops.transformer import DiffusionTransformer
        from opbuild.ops.transformer.kernels import Kernels

        return DiffusionTransformer("portable", Kernels())
