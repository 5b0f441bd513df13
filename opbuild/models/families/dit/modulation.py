"""Layer norms whose scale and shift come from the timestep, and the GEMMs that give those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opbuild.models.families.dit.linear import Weights, weights_of
from opbuild.models.families.dit.step import Step, once, plain_step
from opbuild.models.families.family import Block
from opbuild.models.fused.forward import class_path, is_stock, is_untouched
from opbuild.models.fused.layers import Module
from opbuild.models.fused.ops import are_plain, transformer_op

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer, Norm

_NORMS = "diffusers.models.normalization"
_LAYER_NORMS = ("torch.nn.modules.normalization.LayerNorm", f"{_NORMS}.FP32LayerNorm")
_SEQUENTIAL = "torch.nn.modules.container.Sequential"
# How many vectors each makes: a shift, a scale and a gate for every sublayer.
_ADAPTIVE = {
    f"{_NORMS}.AdaLayerNormZeroSingle": 3,
    f"{_NORMS}.AdaLayerNormZero": 6,
    f"{_NORMS}.SD35AdaLayerNormZeroX": 9,
}


class Modulated(NamedTuple):
    """`norm(x) * (1 + scale) + shift`."""

    norm: Module
    x: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None


def normalise(
    op: DiffusionTransformer | None, layers: Sequence[Modulated], in_float: bool = False
) -> list[Tensor]:
    """The result of each, in one launch. With `in_float`, a norm that is called gets fp32."""
    work = [op and _as_norm(op, *layer) for layer in layers]
    if op and all(work):
        return op.norms([each for each in work if each])
    results = []
    for norm, x, scale, shift in layers:
        y = norm(x.float() if in_float else x)
        y = y if scale is None else y * (1 + scale) + shift
        results.append(y.type_as(x) if in_float else y)
    return results


def _as_norm(
    op: DiffusionTransformer, norm: Module, x: Tensor, scale: Tensor | None, shift: Tensor | None
) -> Norm | None:
    name = class_path(type(norm))
    if name not in _LAYER_NORMS or not is_stock(norm, name) or not are_plain(x):
        return None
    weight, bias, dtypes = norm.weight, norm.bias, (x.dtype, torch.float32)
    for each in (weight, bias):
        if each is not None and not (
            are_plain(each) and each.device == x.device and each.dtype in dtypes
        ):
            return None
    fits = tuple(norm.normalized_shape) == x.shape[2:]
    return op.Norm(x, scale, shift, norm.eps, weight, bias) if fits else None


def _projection(module: Module) -> Module | None:
    """The linear layer that follows the module's SiLU, if we may do the work of both."""
    name = class_path(type(module))
    if name in _ADAPTIVE:
        silu, layer = module.silu, module.linear
    elif name == _SEQUENTIAL and len(module) == 2:
        silu, layer = module
    else:
        return None
    stock = is_stock(module, name) and is_stock(silu, "torch.nn.modules.activation.SiLU")
    return layer if stock else None


def _together(
    op: DiffusionTransformer, layers: Sequence[Module], x: Tensor
) -> dict[Module, Tensor]:
    """The results of those layers that are plain, in one launch."""
    plain: dict[Module, Weights] = {}
    for layer in layers:
        found = weights_of(layer, x)
        if found and not found.adapters and found.weight.size(1) == x.size(1):
            plain[layer] = found
    weights, biases = [w.weight for w in plain.values()], [w.bias for w in plain.values()]
    return dict(zip(plain, op.modulations(x, weights, biases), strict=True))


def _for_the_rest_of(
    step: Step, op: DiffusionTransformer, first: Module, x: Tensor
) -> dict[Module, Tensor]:
    layers = [layer for module in step.modules if (layer := _projection(module))]
    return _together(op, layers[layers.index(first) :] if first in layers else [], x)


def vectors(
    op: DiffusionTransformer | None, modules: Sequence[Module], temb: Tensor
) -> list[Tensor | None]:
    """`linear(silu(temb))` of each module, or None where its layers have to be called."""
    if op is None or not are_plain(temb):
        return [None] * len(modules)
    layers = [_projection(module) for module in modules]
    x, found = once(F.silu, temb), {}
    if step := plain_step():
        if vectors not in step.results:
            step.results[vectors] = x, _for_the_rest_of(step, op, layers[0], x)
        if step.results[vectors][0] is x:
            found = step.results[vectors][1]
    if not all(layer in found for layer in layers):
        found = _together(op, layers, x)
    return [found.get(layer) for layer in layers]


def _may_inline(module: Module) -> bool:
    name = class_path(type(module))
    return (
        name in _ADAPTIVE
        and is_stock(module, name)
        and getattr(module, "emb", None) is None
        and is_untouched(module.norm)
    )


def adaptive_norms(
    op: DiffusionTransformer | None,
    modules: Sequence[Module],
    inputs: Sequence[Tensor],
    temb: Tensor,
) -> list[Sequence[Tensor]]:
    """What diffusers' adaptive norms return, with each vector as `[batch, 1, width]`.

    That is the modulated input and its gate; then the feed-forward's shift, scale and gate; and
    then, for a second attention, its input and gate.
    """
    if op is None or not all(map(_may_inline, modules)):
        results = [module(x, emb=temb) for module, x in zip(modules, inputs, strict=True)]
        return [[y[:, None] if y.dim() == 2 else y for y in result] for result in results]
    parts = []
    for module, row in zip(modules, vectors(op, modules, temb), strict=True):
        found = module.linear(module.silu(temb)) if row is None else row
        parts.append(found[:, None].chunk(_ADAPTIVE[class_path(type(module))], 2))
    layers = [
        Modulated(module.norm, x, each[start + 1], each[start])
        for module, x, each in zip(modules, inputs, parts, strict=True)
        for start in range(0, len(each), 6)
    ]
    normed = iter(normalise(op, layers))
    return [
        (next(normed), *each[2:6], *((next(normed), each[8]) if each[6:] else ())) for each in parts
    ]


def continuous_norm(module: Module, x: Tensor, conditioning_embedding: Tensor) -> Any:
    """The `forward` of the norm that ends a model."""
    temb = conditioning_embedding
    if x.dim() != 3 or temb.dim() != 2 or len(temb) not in (1, len(x)):
        return NotImplemented
    scale, shift = module.linear(module.silu(temb).to(x.dtype))[:, None].chunk(2, 2)
    return normalise(transformer_op(x, scale), [Modulated(module.norm, x, scale, shift)])[0]


BLOCKS = {f"{_NORMS}.AdaLayerNormContinuous": Block("adaptive norm", continuous_norm)}
