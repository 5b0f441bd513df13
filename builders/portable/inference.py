"""The inference op for an accelerator that brings no kernels of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opbuild.authoring.builder import OpBuilder

if TYPE_CHECKING:
    from opbuild.ops.inference import Inference


class InferenceBuilder(OpBuilder):
    """The inference op in plain PyTorch. It compiles nothing and runs on any device."""

    NAME = "inference"

    def bind(self) -> Inference:
        from opbuild.ops.inference import Inference
        from opbuild.ops.inference.reference import ReferenceKernels

        return Inference("portable", ReferenceKernels())
