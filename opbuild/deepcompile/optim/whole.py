"""Steps that DTensor cannot take on a parameter's parts. Every rank takes them on the whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from opbuild.deepcompile.sharding.params import Param, local

_ADAFACTORS = ("torch.optim", "transformers.optimization")


def is_adafactor(optimizer: Optimizer) -> bool:
    """These two treat each parameter by itself."""
    kind = type(optimizer)
    return kind.__name__ == "Adafactor" and kind.__module__.startswith(_ADAFACTORS)


def needs_whole(optimizer: Optimizer, param: Param) -> bool:
    """Adafactor works on norms in place. Muon's GEMMs fail where some ranks hold no row."""
    if param.dtensor is None or param.dtensor.grad is None:
        return False
    is_muon = isinstance(optimizer, getattr(torch.optim, "Muon", ()))
    return is_adafactor(optimizer) or (is_muon and param.shape[0] < param.split.world)


def _whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


@torch.no_grad()
def step_whole(optimizer: Optimizer, param: Param, step: Callable[[Optimizer], object]) -> None:
    """The optimizer's groups hold this parameter alone. Its factored state stays whole."""
    whole = nn.Parameter(_whole(param.dtensor))
    whole.grad = _whole(param.dtensor.grad)
    for group in optimizer.param_groups:
        group["params"] = [whole for _ in group["params"]]
    state = optimizer.state[param.dtensor]
    optimizer.state[whole] = {key: _whole(value) for key, value in state.items()}
    try:
        step(optimizer)
    finally:
        stepped = optimizer.state.pop(whole)
    local(param.dtensor).copy_(local(param.wrap(param.cut(whole))))
    for key, value in stepped.items():
        elementwise = isinstance(value, Tensor) and value.dim() and value.shape == whole.shape
        state[key] = param.wrap(param.cut(value)) if elementwise else value
