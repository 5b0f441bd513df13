"""Fused `forward`s of diffusers' attention, feed-forward and transformer blocks.

The attention processor stays the user's choice: diffusers tests its exact class in several places,
so one of ours would change what those methods do. Attention is fused while it is the default one.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opbuild.models.families.stable_diffusion.batching import (
    PROCESSOR,
    has_stock_processor,
    keys_and_values,
)
from opbuild.models.fused import layers
from opbuild.models.fused.forward import inlines, is_inlined, runs
from opbuild.models.fused.layers import Module
from opbuild.models.fused.ops import are_plain, attend, spatial_op

_GEGLU = "diffusers.models.activations.GEGLU"


def _tokens(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(1, 2)


def _image(tokens: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(tokens, 1, like.shape[2:]).permute(0, 3, 1, 2)


def attention_objection(block: Module) -> str | None:
    extras = ("spatial_norm", "norm_cross", "norm_q", "norm_k", "add_k_proj")
    if found := [name for name in extras if getattr(block, name, None) is not None]:
        return f"it has {' and '.join(found)}"
    if block.to_k is None or block.to_out is None:
        return "it lacks some of the four projections"
    return None


@inlines(f"{PROCESSOR}.__call__")
def attention(
    block: Module,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    *,
    temb: Any = None,  # Only a spatial norm reads it.
) -> Any:
    residual = hidden_states if block.residual_connection else None
    return _attention(block, hidden_states, encoder_hidden_states, attention_mask, residual)


def _attention(
    block: Module, hidden_states: Tensor, prompt: Any, mask: Any, residual: Tensor | None
) -> Any:
    x = hidden_states
    if (
        not has_stock_processor(block)
        or attention_objection(block)
        or not are_plain(x, prompt)
        or x.dim() not in ((3, 4) if block.group_norm is None else (4,))
        or (prompt is not None and (prompt.dim() != 3 or prompt.size(0) != x.size(0)))
        or not layers.is_inactive(block.to_out[1])
    ):
        return NotImplemented
    is_image, norm = x.dim() == 4, block.group_norm
    residual = _tokens(residual) if is_image and residual is not None else residual
    if norm is not None and layers.group_norm_op(norm, x):
        x = layers.group_norm(norm, x)
    elif norm is not None:
        x = norm(x.flatten(2)).unflatten(2, x.shape[2:])
    x = _tokens(x) if is_image else x

    if prompt is None:
        q, k, v = layers.linears((block.to_q, block.to_k, block.to_v), x)
    else:
        q, (k, v) = layers.linear(block.to_q, x), keys_and_values(block, prompt)
    if mask is not None:
        mask = block.prepare_attention_mask(mask, k.size(1), k.size(0))
        mask = mask.view(k.size(0), block.heads, -1, mask.size(-1))
    out = layers.linear(block.to_out[0], attend(q, k, v, block.heads, mask, False, None), residual)
    out = _image(out, hidden_states) if is_image else out
    return out if block.rescale_output_factor == 1 else out / block.rescale_output_factor


def feed_forward_objection(block: Module) -> str | None:
    if len(block.net) != 3 or not is_inlined(block.net[0], _GEGLU):
        return "it is not a plain GEGLU, dropout and projection"
    return "its GELU has been replaced" if "gelu" in block.net[0].__dict__ else None


@inlines(f"{_GEGLU}.forward")
def feed_forward(block: Module, hidden_states: Tensor) -> Any:
    if feed_forward_objection(block):
        return NotImplemented
    return _feed_forward(block, hidden_states, None)


def _feed_forward(block: Module, x: Tensor, residual: Tensor | None) -> Tensor:
    geglu, dropout, last = block.net
    if op := layers.linear_op(geglu.proj, x):
        x = op.linear(x, geglu.proj.weight, geglu.proj.bias, activation="geglu")
    elif op := spatial_op(x := geglu.proj(x)):
        x = op.geglu(x)
    else:
        value, gate = x.chunk(2, dim=-1)
        x = value * F.gelu(gate)
    return layers.linear(last, x if layers.is_inactive(dropout) else dropout(x), residual)


def _attend_add_norm(
    block: Module, norm: Module, x: Tensor, normed: Tensor, prompt: Any, mask: Any, extras: Any
) -> tuple[Tensor, Tensor]:
    """`x` plus the attention of `normed`, and the next norm of that."""
    op = spatial_op(x)
    if (
        op
        and op.has_epilogues(x)
        and not extras
        and runs(block, attention)
        and not block.residual_connection
        and block.rescale_output_factor == 1
        and (total := _attention(block, normed, prompt, mask, x)) is not NotImplemented
    ):
        return total, layers.layer_norm(norm, total)
    change = block(normed, encoder_hidden_states=prompt, attention_mask=mask, **extras)
    return layers.add_layer_norm(norm, change, x)


def transformer_block_objection(block: Module) -> str | None:
    if block.norm_type != "layer_norm":
        return f"its norms are {block.norm_type!r}"
    return None if block.pos_embed is None else "it has position embeddings"


def transformer_block(
    block: Module,
    hidden_states: Tensor,
    attention_mask: Any = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None,
    timestep: Any = None,
    cross_attention_kwargs: Any = None,
    class_labels: Any = None,
    added_cond_kwargs: Any = None,
) -> Any:
    x, prompt, extras = hidden_states, encoder_hidden_states, cross_attention_kwargs or {}
    if (
        transformer_block_objection(block)
        or x.dim() != 3
        or block._chunk_size is not None
        or extras.keys() & {"gligen", "scale"}
    ):
        return NotImplemented
    x, normed = _attend_add_norm(
        block.attn1,
        block.norm3 if block.attn2 is None else block.norm2,
        x,
        layers.layer_norm(block.norm1, x),
        prompt if block.only_cross_attention else None,
        attention_mask,
        extras,
    )
    if block.attn2 is not None:
        mask = encoder_attention_mask
        x, normed = _attend_add_norm(block.attn2, block.norm3, x, normed, prompt, mask, extras)
    if runs(block.ff, feed_forward) and not feed_forward_objection(block.ff):
        return _feed_forward(block.ff, normed, x)
    return block.ff(normed) + x


def spatial_transformer_objection(model: Module) -> str | None:
    return None if model.is_input_continuous else "its input is patches or token ids"


def spatial_transformer(
    model: Module,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    timestep: Any = None,
    added_cond_kwargs: Any = None,
    class_labels: Any = None,
    cross_attention_kwargs: Any = None,
    attention_mask: Any = None,
    encoder_attention_mask: Any = None,
    return_dict: bool = True,
) -> Any:
    image = hidden_states
    if spatial_transformer_objection(model):
        return NotImplemented
    masks = [
        ((1 - mask.to(image.dtype)) * -10000.0).unsqueeze(1)
        if mask is not None and mask.dim() == 2
        else mask
        for mask in (attention_mask, encoder_attention_mask)
    ]
    x = layers.group_norm(model.norm, image)
    if model.use_linear_projection:
        x = layers.linear(model.proj_in, _tokens(x))
    else:
        x = _tokens(layers.conv(model.proj_in, x))
    for block in model.transformer_blocks:
        x = block(
            x,
            attention_mask=masks[0],
            encoder_hidden_states=encoder_hidden_states,
            encoder_attention_mask=masks[1],
            timestep=timestep,
            cross_attention_kwargs=cross_attention_kwargs,
            class_labels=class_labels,
        )
    if model.use_linear_projection:
        x = _image(layers.linear(model.proj_out, x, _tokens(image)), image)
    else:
        x = layers.conv(model.proj_out, _image(x, image), image)
    if not return_dict:
        return (x,)
    return sys.modules[type(model).__module__].Transformer2DModelOutput(sample=x)
