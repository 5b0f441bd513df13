"""What a back end of the transformer op brings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opbuild.ops.transformer.layers import Linear, Norm, reference

Plan = Callable[[Sequence[Any]], list[Tensor]]


def by_reference(layers: Sequence[Norm | Linear]) -> list[Tensor]:
    return [reference(layer) for layer in layers]


class Kernels:
    """The reference, which is the portable back end. Others override what they speed up."""

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        return []

    def plan(self, layers: Sequence[Norm | Linear]) -> Plan:
        """What runs these checked layers, and later ones that differ only in their addresses."""
        return by_reference

    def modulations(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> list[Tensor]:
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
