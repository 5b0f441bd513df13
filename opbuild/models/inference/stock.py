"""Reading a diffusers `Attention`, and refusing one that computes more than plain attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opbuild.errors import InputError, UnsupportedError
from opbuild.models.fused.forward import is_untouched

# The processors that compute plain attention, and whether each reads the layer's `scale`.
_READS_SCALE = {
    "AttnProcessor": True,
    "SlicedAttnProcessor": True,
    "XFormersAttnProcessor": True,
    "AttnProcessor2_0": False,
    "FusedAttnProcessor2_0": False,
}
# Attribute -> the constructor argument that sets it.
_EXTRA_PARTS = {
    "group_norm": "norm_num_groups",
    "spatial_norm": "spatial_norm_dim",
    "norm_cross": "cross_attention_norm",
    "norm_q": "qk_norm",
    "norm_k": "qk_norm",
    "add_k_proj": "added_kv_proj_dim",
    "to_add_out": "context_pre_only",
}


@dataclass(frozen=True)
class StockLayer:
    """A stock layer in our terms. The weights are `[in, out]`, and may be views of its own."""

    heads: int
    head_size: int
    context_size: int
    scale: float
    weights: dict[str, Tensor | None]


def read_stock_layer(attn: Any) -> StockLayer:
    """Describe a layer, or raise an error that names every feature in the way."""
    if not any(_is_diffusers(cls, "Attention") for cls in type(attn).__mro__):
        raise InputError(
            "from_diffusers takes a diffusers.models.attention_processor.Attention, not "
            f"{type(attn).__name__}."
        )
    if lacking := _lacking(attn):
        raise UnsupportedError(
            f"DiffusersAttention cannot stand in for this layer, which has: {'; '.join(lacking)}. "
            "Keep the stock layer; opbuild.optimize() speeds up a model without converting it."
        )
    q, k, v = _projections(attn)
    out = attn.to_out[0]
    weights = {"attn_ow": out.weight.detach().t(), "attn_ob": out.bias}
    if attn.is_cross_attention or len({bias is None for _, bias in (q, k, v)}) > 1:
        for letter, (weight, bias) in zip("qkv", (q, k, v), strict=True):
            weights[f"attn_{letter}w"], weights[f"attn_{letter}b"] = weight.t(), bias
    else:
        weights["attn_qkvw"] = torch.cat([q[0], k[0], v[0]]).t()
        weights["attn_qkvb"] = None if q[1] is None else torch.cat([q[1], k[1], v[1]])
    head_size = q[0].size(0) // attn.heads
    scale = attn.scale if _READS_SCALE[type(attn.processor).__name__] else head_size**-0.5
    return StockLayer(attn.heads, head_size, k[0].size(1), scale, weights)


def _projections(attn: Any) -> list[tuple[Tensor, Any]]:
    """The `[out, in]` weights and biases that the layer's processor reads for q, k and v."""
    if type(attn.processor).__name__ != "FusedAttnProcessor2_0":
        linears = [(attn.to_q, 1), (attn.to_k, 1), (attn.to_v, 1)]
    elif attn.is_cross_attention:
        linears = [(attn.to_q, 1), (attn.to_kv, 2)]
    else:
        linears = [(attn.to_qkv, 3)]
    found: list[tuple[Tensor, Any]] = []
    for linear, parts in linears:
        biases = [None] * parts if linear.bias is None else linear.bias.detach().chunk(parts)
        found += zip(linear.weight.detach().chunk(parts), biases, strict=True)
    return found


def _lacking(attn: Any) -> list[str]:
    processor = type(attn.processor)
    found = [
        f"{part} ({argument})"
        for part, argument in _EXTRA_PARTS.items()
        if getattr(attn, part, None) is not None
    ]
    features = {
        f"the processor {processor.__name__}": not any(
            _is_diffusers(processor, name) for name in _READS_SCALE
        ),
        f"its own forward ({type(attn).__name__})": not _is_diffusers(
            next(cls for cls in type(attn).__mro__ if "forward" in vars(cls)), "Attention"
        ),
        "residual_connection": attn.residual_connection,
        "rescale_output_factor": attn.rescale_output_factor != 1,
        "only_cross_attention": attn.only_cross_attention,
        "is_causal": getattr(attn, "is_causal", False),
        "kv_heads": attn.inner_kv_dim != attn.inner_dim,
        "out_dim": attn.out_dim != attn.query_dim,
        "pre_only": attn.to_out is None,
        "dropout in training mode (call .eval())": attn.to_out is not None
        and attn.to_out[1].training
        and attn.dropout > 0,
        "a scale that is not positive": attn.scale <= 0,
    }
    found += [feature for feature, present in features.items() if present]
    for name, module in attn.named_modules():
        if not is_untouched(module):
            found.append(f"a hook on {name or 'the layer'} (offloading adds them)")
        if name in ("to_q", "to_k", "to_v", "to_qkv", "to_kv", "to_out.0"):
            if type(module) is not nn.Linear or type(module.weight) is not nn.Parameter:
                kind = f"{type(module).__module__}.{type(module).__name__}"
                found.append(f"{name} of type {kind} (a LoRA, or quantised: merge it first)")
            elif module.weight.is_meta:
                found.append(f"{name} on the meta device (load its weights first)")
    return found


def _is_diffusers(cls: type, name: str) -> bool:
    return cls.__name__ == name and cls.__module__ == "diffusers.models.attention_processor"
