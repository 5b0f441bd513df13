"""Wan 2.1 and 2.2, from text or from an image, and VACE."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opbuild.models.families.dit import attention as heads
from opbuild.models.families.dit import feed_forward, step
from opbuild.models.families.dit.linear import Residual, add, project, run
from opbuild.models.families.dit.modulation import Modulated, normalise
from opbuild.models.families.family import Block, Family, Model
from opbuild.models.fused.forward import inlines, runs
from opbuild.models.fused.layers import Module
from opbuild.models.fused.ops import TRANSFORMER, are_plain, transformer_op
from opbuild.models.fused.trial import on_trial

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer

_WAN = "diffusers.models.transformers.transformer_wan.Wan"
_VACE = "diffusers.models.transformers.transformer_wan_vace.WanVACETransformer3DModel"
_PROCESSOR = f"{_WAN}AttnProcessor"
_TEXT_LENGTH = 512  # The processor takes what comes before these tokens for an image's.


def _streams(attn: Module, x: Tensor, context: Tensor | None) -> list[heads.Stream]:
    """Those that give the query, the key and value, and an image's key and value."""
    packed = attn.fused_projections
    if context is None:
        return [heads.own_stream(attn, x, packed)]
    image = []
    if attn.add_k_proj is not None:
        layers = (attn.to_added_kv,) if packed else (attn.add_k_proj, attn.add_v_proj)
        start = context.size(1) - _TEXT_LENGTH
        image = [heads.Stream(context[:, :start], layers, (attn.norm_added_k, None))]
        context = context[:, start:]
    layers = (attn.to_kv,) if packed else (attn.to_k, attn.to_v)
    query = heads.Stream(x, [attn.to_q], [attn.norm_q])
    return [query, heads.Stream(context, layers, (attn.norm_k, None)), *image]


def _turned(x: Tensor, size: int, rotary: Any) -> Tensor:
    x = torch.unflatten(x, 2, (-1, size))
    even, odd = torch.unflatten(x, -1, (-1, 2)).unbind(-1)
    cos, sin, out = rotary[0][..., 0::2], rotary[1][..., 1::2], torch.empty_like(x)
    out[..., 0::2] = even * cos - odd * sin
    out[..., 1::2] = even * sin + odd * cos
    return out.flatten(2)


def _attention(
    op: DiffusionTransformer | None,
    attn: Module,
    x: Tensor,
    context: Tensor | None,
    mask: Any,
    rotary: Any,
    residual: Residual | None,
) -> Tensor:
    streams, size = _streams(attn, x, context), attn.inner_dim // attn.heads
    if (
        op
        and heads.have_plain_norms(streams, attn.inner_dim)
        and all(heads.is_table(each, x, (1, x.size(1), 1, size)) for each in rotary or ())
    ):
        table = rotary and step.once(heads.pairs_table, *rotary)
        q, k, v, *image = run(op, [w for s in streams for w in heads.linears_of(op, s, table)])
    else:
        q, k, v, *image = (y for s in streams for y in heads.called_heads(s, lambda y: y))
        q, k = (_turned(q, size, rotary), _turned(k, size, rotary)) if rotary else (q, k)
    out = heads.attend(attn.processor, (q, k, v), size, mask)
    if image:
        out = out + heads.attend(attn.processor, (q, *image), size)
    return project(op, [attn.to_out[0]], [out], residual and [residual])[0]


def _takes(attn: Module, context: Tensor | None, rotary: Any) -> bool:
    if not heads.has_processor(attn, _PROCESSOR):
        return False
    if context is None:
        return not attn.is_cross_attention and attn.add_k_proj is None
    return attn.is_cross_attention and rotary is None


@inlines(f"{_PROCESSOR}.__call__")
def attention(
    attn: Module,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    rotary_emb: Any = None,
) -> Any:
    x, context = hidden_states, encoder_hidden_states
    if not _takes(attn, context, rotary_emb) or not step.are_streams(x, context):
        return NotImplemented
    out = _attention(transformer_op(x), attn, x, context, attention_mask, rotary_emb, None)
    return attn.to_out[1](out) if on_trial() else out


def _add_attention(
    op: DiffusionTransformer | None,
    attn: Module,
    x: Tensor,
    context: Tensor | None,
    rotary: Any,
    residual: Residual,
) -> Tensor:
    if runs(attn, attention) and _takes(attn, context, rotary):
        return _attention(op, attn, x, context, None, rotary, residual)
    return add(op, [attn(x, context, None, rotary)], [residual])[0]


def wan_block(
    block: Module,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Any,
) -> Any:
    x, table = hidden_states, block.scale_shift_table
    fits, op = step.enter_block(x, encoder_hidden_states, len(temb))
    if not fits or not are_plain(table) or temb.dim() not in (3, 4):
        return NotImplemented
    # Wan 2.2 gives each token a timestep of its own.
    vectors = (table.float() + temb).reshape(len(temb), -1, 6, x.size(2))
    shift, scale, gate, *for_mlp = vectors.unbind(2)
    (normed,) = normalise(op, [Modulated(block.norm1, x, scale, shift)], in_float=True)
    x = _add_attention(op, block.attn1, normed, None, rotary_emb, Residual(x, gate))
    (normed,) = normalise(op, [Modulated(block.norm2, x)], in_float=True)
    x = _add_attention(op, block.attn2, normed, encoder_hidden_states, None, Residual(x))
    del normed
    layers = [(block.norm3, block.ffn)]
    return feed_forward.add_feed_forward(op, layers, [x], [for_mlp], in_float=True)[0]


def _values(model: Module, latents: Tensor) -> int:
    config = model.config
    tokens = latents.numel() // config.in_channels // math.prod(config.patch_size)
    return int(tokens * config.num_attention_heads * config.attention_head_dim)


_TRANSFORMER = Block("shared rotary table", step.transformer)

FAMILY = Family(
    models={
        f"{_WAN}Transformer3DModel": Model(
            suits_graphs=step.graphs_pay(_values), ops=(TRANSFORMER,)
        ),
        _VACE: Model(graphed=(), ops=(TRANSFORMER,)),
    },
    blocks={
        f"{_WAN}Transformer3DModel": _TRANSFORMER,
        _VACE: _TRANSFORMER,
        f"{_WAN}TransformerBlock": Block("Wan block", wan_block),
        f"{_WAN}Attention": heads.block(attention, _PROCESSOR),
        **feed_forward.BLOCKS,
    },
)
