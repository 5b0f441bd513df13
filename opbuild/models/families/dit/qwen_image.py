"""Qwen-Image, with its editing, layered and ControlNet variants.

These are not graphed: the model's own code keeps its rotary tables on the host, and copies from
there in every call. Its blocks are long enough to hide their launches.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opbuild.models.families.dit import attention as heads
from opbuild.models.families.dit import feed_forward, modulation, step
from opbuild.models.families.dit.linear import Residual, add, clipped, project
from opbuild.models.families.dit.modulation import Modulated, normalise, vectors
from opbuild.models.families.family import Block, Family, Model
from opbuild.models.fused.forward import inlines, runs
from opbuild.models.fused.layers import Module
from opbuild.models.fused.ops import TRANSFORMER, transformer_op
from opbuild.models.fused.trial import on_trial

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer

_QWEN = "diffusers.models.transformers.transformer_qwenimage.Qwen"
_CONTROLNET = "diffusers.models.controlnets.controlnet_qwenimage.QwenImageControlNetModel"
_PROCESSOR = f"{_QWEN}DoubleStreamAttnProcessor2_0"


def _joint_mask(text_mask: Tensor, length: int) -> Tensor:
    ones = torch.ones((len(text_mask), length), dtype=torch.bool, device=text_mask.device)
    return torch.cat([text_mask, ones], dim=1)[:, None, None]


def _turned(x: Tensor, table: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * table[:, None]).flatten(3).type_as(x)


def _attention(
    op: DiffusionTransformer | None,
    attn: Module,
    inputs: Sequence[Tensor],
    text_mask: Tensor | None,
    rotary: Any,
    residuals: Sequence[Residual] | None,
) -> list[Tensor]:
    (image, text), size = inputs, attn.inner_dim // attn.heads
    streams = heads.added_stream(attn, text), heads.own_stream(attn, image)
    tables = (None, None) if rotary is None else (rotary[1], rotary[0])
    if (
        op
        and heads.have_plain_norms(streams, size)
        and all(
            t is None or (heads.is_table(t, x, (x.size(1), size // 2)) and t.dtype == torch.cfloat)
            for t, x in zip(tables, (text, image), strict=True)
        )
    ):
        pairs = [t if t is None else torch.view_as_real(t.resolve_conj()) for t in tables]
        found = heads.fused_heads(op, streams, pairs)
    else:
        pieces = []
        for stream, table in zip(streams, tables, strict=True):
            q, k, v = heads.called_heads(stream, lambda y: y.unflatten(-1, (-1, size)))
            pieces.append((q, k, v) if table is None else (_turned(q, table), _turned(k, table), v))
        found = [heads.joined(each).flatten(2) for each in zip(*pieces, strict=True)]
    mask = None if text_mask is None else step.once(_joint_mask, text_mask, image.size(1))
    out = heads.attend(attn.processor, found, size, mask)
    text, image = out.split_with_sizes([text.size(1), image.size(1)], 1)
    return project(op, (attn.to_out[0], attn.to_add_out), (image, text), residuals)


@inlines(f"{_PROCESSOR}.__call__")
def attention(
    attn: Module,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    *,
    encoder_hidden_states_mask: Any = None,
    image_rotary_emb: Any = None,
) -> Any:
    inputs = hidden_states, encoder_hidden_states
    if (
        encoder_hidden_states is None
        or attention_mask is not None
        or not heads.has_processor(attn, _PROCESSOR)
        or not step.are_streams(*inputs)
    ):
        return NotImplemented
    op = transformer_op(hidden_states)
    image, text = _attention(op, attn, inputs, encoder_hidden_states_mask, image_rotary_emb, None)
    return (attn.to_out[1](image) if on_trial() else image), text


def _by_token(found: Sequence[Tensor], index: Tensor | None) -> Sequence[Tensor]:
    """When editing, the first half of the rows is for the latents and the second for the images."""
    if index is None:
        return found
    half = len(found[0]) // 2
    return [torch.where(index[..., None] == 0, each[:half], each[half:]) for each in found]


def qwen_block(
    block: Module,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Any,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
    modulate_index: Any = None,
) -> Any:
    streams, attn = (hidden_states, encoder_hidden_states), block.attn
    rows = len(temb) // 2 if block.zero_cond_t else len(temb)
    fits, op = step.enter_block(*streams, rows)
    if not fits or temb.dim() != 2 or len(temb) != rows * (1 if modulate_index is None else 2):
        return NotImplemented
    for_image, for_text = vectors(op, (block.img_mod, block.txt_mod), temb)
    for_image = block.img_mod(temb) if for_image is None else for_image
    for_text = block.txt_mod(temb[:rows]) if for_text is None else for_text
    image, text = for_image[:, None].chunk(6, 2), for_text[:rows, None].chunk(6, 2)
    shift, scale, gate = _by_token(image[:3], modulate_index)
    norms = [
        Modulated(block.img_norm1, hidden_states, scale, shift),
        Modulated(block.txt_norm1, encoder_hidden_states, text[1], text[0]),
    ]
    inputs, mask = normalise(op, norms), encoder_hidden_states_mask
    residuals = Residual(hidden_states, gate), Residual(encoder_hidden_states, text[2])
    if (
        not joint_attention_kwargs
        and runs(attn, attention)
        and heads.has_processor(attn, _PROCESSOR)
    ):
        sums = _attention(op, attn, inputs, mask, image_rotary_emb, residuals)
    else:
        changes = attn(
            hidden_states=inputs[0],
            encoder_hidden_states=inputs[1],
            encoder_hidden_states_mask=mask,
            image_rotary_emb=image_rotary_emb,
            **joint_attention_kwargs or {},
        )
        sums = add(op, changes, residuals)
    layers = (block.img_norm2, block.img_mlp), (block.txt_norm2, block.txt_mlp)
    for_mlp = _by_token(image[3:], modulate_index), text[3:]
    x, context = feed_forward.add_feed_forward(op, layers, sums, for_mlp)
    return clipped(context), clipped(x)


_MODELS = f"{_QWEN}ImageTransformer2DModel", _CONTROLNET

FAMILY = Family(
    models=dict.fromkeys(_MODELS, Model(graphed=(), ops=(TRANSFORMER,))),
    blocks={
        **dict.fromkeys(_MODELS, Block("shared modulation", step.transformer)),
        f"{_QWEN}ImageTransformerBlock": Block("Qwen-Image block", qwen_block),
        "diffusers.models.attention_processor.Attention": heads.block(
            attention, _PROCESSOR, masks_keys=True
        ),
        **feed_forward.BLOCKS,
        **modulation.BLOCKS,
    },
)
