"""Hands linear layers to the transformer op, with what follows each as its epilogue.

A layer that is not a plain `nn.Linear` or LoRA is called, and only its epilogue is fused. Nothing
writes to what such a call returns, since a hook may have kept it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from opbuild.models.fused.forward import is_stock
from opbuild.models.fused.layers import Module, is_inactive
from opbuild.models.fused.ops import are_plain

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer, Linear

LINEAR = "torch.nn.modules.linear.Linear"
LORA = "peft.tuners.lora.layer.Linear"


class Residual(NamedTuple):
    """What a layer's result is added to, after it is multiplied by the gate."""

    x: Tensor
    gate: Tensor | None = None


class Weights(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapters: Sequence[tuple[Tensor, Tensor, float]] = ()
    """The down and up projections and the scale of each active LoRA."""


def weights_of(layer: Module, x: Tensor) -> Weights | None:
    """What the layer would compute with, or None if it has to be called."""
    if is_stock(layer, LINEAR):
        # Far quicker than attributes, and a block has a dozen of these.
        parameters = layer._parameters
        if "weight" not in parameters or "bias" not in parameters:
            return None
        weight, bias = parameters["weight"], parameters["bias"]
        return Weights(weight, bias) if are_plain(x, weight, bias) else None
    if not is_stock(layer, LORA) or (base := weights_of(layer.base_layer, x)) is None:
        return None
    if layer.merged or layer.disable_adapters:
        # With both, the call takes the adapters out of the weight.
        return None if layer.merged and layer.disable_adapters else base
    adapters = [_adapter(layer, name, x) for name in layer.active_adapters if name in layer.lora_A]
    found = [each for each in adapters if each is not None]
    return base._replace(adapters=[*base.adapters, *found]) if len(found) == len(adapters) else None


def _adapter(layer: Module, name: str, x: Tensor) -> tuple[Tensor, Tensor, float] | None:
    down, up = weights_of(layer.lora_A[name], x), weights_of(layer.lora_B[name], x)
    dropout, scale = layer.lora_dropout[name], layer.scaling[name]
    if (
        down is None
        or up is None
        or any(each.bias is not None or each.adapters for each in (down, up))
        or name in layer.lora_variant
        or not isinstance(scale, float | int)
        or not (is_stock(dropout, "torch.nn.modules.linear.Identity") or is_inactive(dropout))
    ):
        return None
    return down.weight, up.weight, scale


def linear(
    op: DiffusionTransformer, layer: Module, x: Tensor, tail: Tensor | None = None, **epilogue: Any
) -> Linear:
    """The work that is left to do for `layer(cat([x, tail]))` and the epilogue."""
    found = weights_of(layer, x)
    if found is None:
        whole = x.contiguous() if tail is None else torch.cat((x, tail), 2)
        return op.Linear(layer(whole).to(x.dtype), **epilogue)
    if not found.adapters:
        return op.Linear(x, found.weight, found.bias, tail=tail, **epilogue)
    (y,) = op.linears([op.Linear(x, found.weight, found.bias, tail=tail)])
    for down, up, scale in found.adapters:
        narrow = x.flatten(0, 1) @ down[:, : x.size(2)].T
        if tail is not None:
            narrow.addmm_(tail.flatten(0, 1), down[:, x.size(2) :].T)
        y.view(-1, y.size(2)).addmm_(narrow, up.T, alpha=scale)
    return op.Linear(y, **epilogue)


def run(op: DiffusionTransformer, linears: Sequence[Linear]) -> list[Tensor]:
    """The result of each, in one launch, without copying those that are finished."""
    results = iter(op.linears([each for each in linears if _is_left(each)]))
    return [next(results) if _is_left(each) else each.x for each in linears]


def _is_left(work: Linear) -> bool:
    return work.weight is not None or work.out is not None or work.has_epilogue


def project(
    op: DiffusionTransformer | None,
    layers: Sequence[Module],
    inputs: Sequence[Tensor],
    residuals: Sequence[Residual] | None,
    tail: Tensor | None = None,
) -> list[Tensor]:
    """Each stream through its layer, and onto its residual if there are any."""
    pairs = zip(layers, inputs, strict=True)
    if op is None:
        changes = [layer(x if tail is None else torch.cat([x, tail], dim=2)) for layer, x in pairs]
        return changes if residuals is None else add(op, changes, residuals)
    if residuals is None:
        return run(op, [linear(op, layer, x, tail) for layer, x in pairs])
    work = [
        linear(op, layer, x, tail, residual=residual, gate=gate)
        for (layer, x), (residual, gate) in zip(pairs, residuals, strict=True)
    ]
    return run(op, work)


def add(
    op: DiffusionTransformer | None, changes: Sequence[Tensor], residuals: Sequence[Residual]
) -> list[Tensor]:
    """Each residual plus its gated change."""
    pairs = list(zip(changes, residuals, strict=True))
    if op and all(are_plain(x, y) and x.shape == y.shape for y, (x, _) in pairs):
        return op.linears([op.Linear(y, gate=gate, residual=x) for y, (x, gate) in pairs])
    # Wan's gates are fp32.
    return [x + y if gate is None else (x + gate * y).type_as(x) for y, (x, gate) in pairs]


def clipped(x: Tensor) -> Tensor:
    return x.clip(-65504, 65504) if x.dtype == torch.float16 else x
