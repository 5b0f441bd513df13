"""The transformer op's methods. Each takes several layers, which a GPU runs in one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opbuild import _torch
from opbuild.ops.checks import FLOATS
from opbuild.ops.library import Op, needs_dispatcher
from opbuild.ops.transformer import checks, layers
from opbuild.ops.transformer.layers import Linear, Norm


class Kernels:
    """The reference, which is the portable back end. Others override what they speed up."""

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        return []

    def norms(self, norms: Sequence[Norm]) -> list[Tensor]:
        return [layers.normalised(norm) for norm in norms]

    def linears(self, linears: Sequence[Linear]) -> list[Tensor]:
        return [layers.projected(linear) for linear in linears]

    def modulations(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> list[Tensor]:
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


_REFERENCE = Kernels()


class DiffusionTransformer(Op[Kernels]):
    """Fused pieces of FLUX, SD 3, Wan, Qwen-Image and their like, in fp16, bf16 and fp32.

    Activations are `[batch, length, width]` and may be slices of a larger tensor, as may `out`.
    The layers of one call must not read each other's results. Autograd, tracers and tensor
    subclasses see the reference.
    """

    Norm = Norm
    Linear = Linear

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        """The builds that calls with this dtype would start. They may run in parallel threads."""
        return self.kernels.build_jobs(dtype, device) if dtype in FLOATS else []

    def norms(self, layers: Sequence[Norm]) -> list[Tensor]:
        """The result of each `Norm`: its `out`, or a new contiguous tensor."""
        return self._run("norms", checks.norms(layers), layers)

    def linears(self, layers: Sequence[Linear]) -> list[Tensor]:
        """The result of each `Linear`: its `out`, or a new contiguous tensor."""
        return self._run("linears", checks.linears(layers), layers)

    def modulations(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
    ) -> list[Tensor]:
        """Many linear layers of one `[batch, depth]`. The results may be columns of one matrix."""
        biases = [None] * len(weights) if biases is None else biases
        return self._run("modulations", checks.modulations(x, weights, biases), x, weights, biases)

    def _run(self, name: str, tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
        direct = tensors and not needs_dispatcher(*tensors) and all(map(Tensor.numel, tensors))
        if direct and name != "modulations":
            checks.outs(name, *arguments)
        run: Callable[..., list[Tensor]] = getattr(self.kernels if direct else _REFERENCE, name)
        if not _torch.any_autocast():
            return run(*arguments)
        with _torch.without_autocast():
            return run(*arguments)
