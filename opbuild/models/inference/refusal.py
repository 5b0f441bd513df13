"""Keeps a layer for inference from giving gradients, though the ops inside it have them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class _NoBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, name: str) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.layer = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # torch.compile traces backward even when it will never run, so the refusal is an op.
        return torch.ops.opbuild.refuse_backward(grad, ctx.layer, grad.shape, grad.dtype), None


def without_backward(x: Tensor, name: str) -> Tensor:
    """`x`, through which backward raises UnsupportedError. Some op must have been loaded."""
    return _NoBackward.apply(x, name) if x.requires_grad else x  # type: ignore[no-untyped-call]
