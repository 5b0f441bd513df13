"""The transformer op's methods. Each takes several layers, which a GPU runs in one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.ops.checks import FLOATS
from opbuild.ops.library import Op, needs_dispatcher
from opbuild.ops.transformer import checks
from opbuild.ops.transformer.kernels import Kernels, Plan, by_reference
from opbuild.ops.transformer.layers import Linear, Norm
from opbuild.ops.transformer.signature import signature_of

_MAX_PLANS = 4096


def _without_autocast(run: Callable[..., list[Tensor]], *arguments: object) -> list[Tensor]:
    if not _torch.any_autocast():
        return run(*arguments)
    with _torch.without_autocast():
        return run(*arguments)


class DiffusionTransformer(Op[Kernels]):
    """Fused pieces of FLUX, SD 3, Wan, Qwen-Image and their like, in fp16, bf16 and fp32.

    Activations are `[batch, length, width]` and may be slices of a larger tensor, as may `out`.
    The layers of one call must not read each other's results. Autograd, tracers and tensor
    subclasses see the reference.
    """

    def __init__(self, backend: str, kernels: Kernels) -> None:
        super().__init__(backend, kernels)
        self._plans: dict[object, Plan] = {}

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        """The builds that calls with this dtype would start. They may run in parallel threads."""
        return self.kernels.build_jobs(dtype, device) if dtype in FLOATS else []

    def norms(self, layers: Sequence[Norm]) -> list[Tensor]:
        """The result of each `Norm`: its `out`, or a new contiguous tensor."""
        return self._run(checks.norms, Norm, layers)

    def linears(self, layers: Sequence[Linear]) -> list[Tensor]:
        """The result of each `Linear`: its `out`, or a new contiguous tensor."""
        return self._run(checks.linears, Linear, layers)

    def modulations(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
    ) -> list[Tensor]:
        """Many linear layers of one `[batch, depth]`. The results may be columns of one matrix."""
        biases = [None] * len(weights) if biases is None else biases
        tensors = checks.modulations(x, weights, biases)
        direct = not needs_dispatcher(*tensors) and _have_elements(tensors)
        kernels = self.kernels if direct else Kernels()
        return _without_autocast(kernels.modulations, x, weights, biases)

    Norm = Norm
    Linear = Linear

    def _run(self, check: Callable[[Any], list[Tensor]], kind: type, layers: Any) -> list[Tensor]:
        if (signature := signature_of(layers, kind)) is None:
            check(layers)
            plan: Plan | None = by_reference
        else:
            plan = self._plans.get(signature)
        if plan is None:
            plan = by_reference
            if _have_elements(check(layers)):
                checks.outs(check.__name__, layers)
                plan = self.kernels.plan(layers)
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[signature] = plan
        return _without_autocast(plan, layers)


def _have_elements(tensors: list[Tensor]) -> bool:
    return bool(tensors) and all(map(Tensor.numel, tensors))
