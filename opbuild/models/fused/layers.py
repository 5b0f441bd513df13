"""Runs a few neighbouring layers as one kernel if they are stock, and else calls them.

Every function here reads the layer's parameters afresh and keeps nothing. So a LoRA wrapper, a
hook or an offloaded weight costs the fusion of that one layer, and new values simply take effect.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opbuild.models.fused import layout
from opbuild.models.fused.forward import is_inlined, is_stock, is_untouched, stock_name
from opbuild.models.fused.library_code import is_torchs
from opbuild.models.fused.ops import spatial_op

if TYPE_CHECKING:
    from opbuild.ops.spatial import SpatialInference

Module = Any  # torch types a module's attributes as `Tensor | Module`, which fits none of these.

CONV = "torch.nn.modules.conv.Conv2d"
GROUP_NORM = "torch.nn.modules.normalization.GroupNorm"
_LORA = "peft.tuners.lora.layer.Conv2d"
_LAYER_NORM = "torch.nn.modules.normalization.LayerNorm"
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.QuickGELUActivation": "quick_gelu",
    "transformers.activations.GELUActivation": "gelu",
}


def activation_name(module: Module) -> str | None:
    """What the spatial op calls this activation, if it has it."""
    path = stock_name(type(module)) or ""
    if path not in _ACTIVATIONS or not is_stock(module, path):
        return None
    # transformers' GELU calls whatever function it was given.
    return (
        _ACTIVATIONS[path] if "act" not in vars(module) or is_torchs(module.act, "gelu") else None
    )


def is_inactive(dropout: Module) -> bool:
    stock = is_stock(dropout, "torch.nn.modules.dropout.Dropout")
    return stock and not (dropout.training and dropout.p > 0)


def fuses_gemms(x: Tensor) -> bool:
    """On a CPU the op would call the same library as the layer, after more checks."""
    return not x.is_cpu


def linear_op(layer: Module, x: Tensor, *others: Tensor | None) -> SpatialInference | None:
    if not fuses_gemms(x) or not is_stock(layer, "torch.nn.modules.linear.Linear"):
        return None
    return spatial_op(x, layer.weight, layer.bias, *others)


def takes_any_layout(conv: Module) -> bool:
    """Other adapters, hooks and patches may call `.view()` on the weight or on the image."""
    return is_inlined(conv.base_layer if is_inlined(conv, _LORA) else conv, CONV)


def conv_op(layer: Module, x: Tensor, *others: Tensor | None) -> SpatialInference | None:
    return _plain_conv_op(layer, x, *others) if is_stock(layer, CONV) else None


def _plain_conv_op(layer: Module, x: Tensor, *others: Tensor | None) -> SpatialInference | None:
    layout.take(layer)
    if (
        not fuses_gemms(x)
        or layer.groups != 1
        or tuple(layer.dilation) != (1, 1)
        or layer.stride[0] != layer.stride[1]
        or isinstance(layer.padding, str)
        or layer.padding[0] != layer.padding[1]
        or layer.padding_mode != "zeros"  # Seamless tiles are circular.
    ):
        return None
    return _image_op(layer, x, *others)


def group_norm_op(layer: Module, x: Tensor, *others: Tensor | None) -> SpatialInference | None:
    return _image_op(layer, x, *others) if is_stock(layer, GROUP_NORM) else None


def _image_op(layer: Module, x: Tensor, *others: Tensor | None) -> SpatialInference | None:
    op = spatial_op(x, layer.weight, layer.bias, *others)
    return op if op is not None and x.dim() == 4 else None


def _layer_norm_op(layer: Module, x: Tensor, *others: Tensor) -> SpatialInference | None:
    if not is_stock(layer, _LAYER_NORM) or tuple(layer.normalized_shape) != x.shape[-1:]:
        return None
    return spatial_op(x, layer.weight, layer.bias, *others)


def affine(norm: Module) -> tuple[int, Tensor | None, Tensor | None, float]:
    return norm.num_groups, norm.weight, norm.bias, norm.eps


def window(conv: Module, pad_end: bool = False) -> dict[str, Any]:
    return {"stride": conv.stride[0], "padding": (conv.padding[0], conv.padding[0] + pad_end)}


def linear(layer: Module, x: Tensor, residual: Tensor | None = None) -> Tensor:
    op = linear_op(layer, x, residual)
    if op and (residual is None or residual.shape == (*x.shape[:-1], layer.weight.size(0))):
        return op.linear(x, layer.weight, layer.bias, residual=residual)
    out: Tensor = layer(x)
    return out if residual is None else out + residual


def activated_linear(layer: Module, activation: Module, x: Tensor) -> Tensor:
    op, name = linear_op(layer, x), activation_name(activation)
    if op and name:
        return op.linear(x, layer.weight, layer.bias, activation=name)
    x = linear(layer, x)
    # Of these, only the quick GELU is several passes in torch.
    op = spatial_op(x) if name == "quick_gelu" else None
    out: Tensor = op.activation(x, "quick_gelu") if op else activation(x)
    return out


def linears(layers: Sequence[Module], x: Tensor) -> list[Tensor]:
    op = linear_op(layers[0], x)
    if op and all(linear_op(layer, x) for layer in layers[1:]):
        return op.linears(x, [each.weight for each in layers], [each.bias for each in layers])
    return [linear(layer, x) for layer in layers]


def conv(
    layer: Module,
    x: Tensor,
    residual: Tensor | None = None,
    *,
    upsample: bool = False,
    pad_end: bool = False,
) -> Tensor:
    """`upsample` first doubles the image; `pad_end` adds a last row and column of zeros."""
    if op := conv_op(layer, x, residual):
        shape = window(layer, pad_end)
        return op.conv2d(x, layer.weight, layer.bias, upsample=upsample, residual=residual, **shape)
    x = F.interpolate(x, scale_factor=2.0, mode="nearest") if upsample else x
    x = F.pad(x, (0, 1, 0, 1)) if pad_end else x
    base: Module = getattr(layer, "base_layer", layer)
    if takes_any_layout(layer):
        layout.take(base)
    else:
        layout.give_back(base)
        x = x.contiguous()
    out: Tensor = layer(x)
    return out if residual is None else residual + out


def call(layer: Module, image: Tensor) -> Tensor:
    """A hook or a patch on the layer may call `.view()` on the image."""
    out: Tensor = layer(image if is_untouched(layer) else image.contiguous())
    return out


def group_norm(layer: Module, x: Tensor, activation: Module = None) -> Tensor:
    silu = False
    if op := group_norm_op(layer, x):
        silu = activation is not None and activation_name(activation) == "silu"
        x = op.group_norm(x, *affine(layer), silu=silu)
    else:
        x = call(layer, x)
    return x if activation is None or silu else call(activation, x)


def layer_norm(layer: Module, x: Tensor) -> Tensor:
    op = _layer_norm_op(layer, x)
    return op.layer_norm(x, layer.weight, layer.bias, layer.eps) if op else layer(x)


def add_layer_norm(layer: Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    op = _layer_norm_op(layer, x, residual)
    if op and x.shape == residual.shape:
        return op.add_layer_norm(x, residual, layer.weight, layer.bias, layer.eps)
    total = torch.add(x, residual)
    return total, layer(total)


def lone_conv(layer: Module, input: Tensor) -> Any:
    """The `forward` of a convolution that belongs to no fused block."""
    op = _plain_conv_op(layer, input)
    return op.conv2d(input, layer.weight, layer.bias, **window(layer)) if op else NotImplemented


def lone_group_norm(layer: Module, input: Tensor) -> Any:
    """The `forward` of a group norm that belongs to no fused block."""
    op = _image_op(layer, input)
    return op.group_norm(input, *affine(layer)) if op else NotImplemented
