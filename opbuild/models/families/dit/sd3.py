"""Stable Diffusion 3 and 3.5, and their ControlNets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from opbuild.models.families.dit import attention as heads
from opbuild.models.families.dit import feed_forward, modulation, step
from opbuild.models.families.dit.linear import Residual, add, project
from opbuild.models.families.dit.modulation import adaptive_norms
from opbuild.models.families.family import Block, Family, Model
from opbuild.models.fused import ops
from opbuild.models.fused.forward import inlines, runs
from opbuild.models.fused.layers import Module
from opbuild.models.fused.trial import on_trial

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer

_MODEL = "diffusers.models.transformers.transformer_sd3.SD3Transformer2DModel"
_CONTROLNET = "diffusers.models.controlnets.controlnet_sd3.SD3ControlNetModel"
_PROCESSOR = "diffusers.models.attention_processor.JointAttnProcessor2_0"


def _attention(
    op: DiffusionTransformer | None,
    attn: Module,
    inputs: Sequence[Tensor],
    residuals: Sequence[Residual] | None,
) -> list[Tensor]:
    """The image's result, and the text's unless there is none or this is the last block."""
    streams = [
        heads.own_stream(attn, inputs[0]),
        *(heads.added_stream(attn, t) for t in inputs[1:]),
    ]
    if op and heads.have_plain_norms(streams, attn.inner_dim // attn.heads):
        q, k, v = heads.fused_heads(op, streams, [None] * len(streams))
    else:
        pieces = [
            heads.called_heads(each, lambda y: y.unflatten(2, (attn.heads, -1)).transpose(1, 2))
            for each in streams
        ]
        q, k, v = (
            heads.joined(each, 2).transpose(1, 2).flatten(2) for each in zip(*pieces, strict=True)
        )
    out = heads.sdpa((q, k, v), attn.heads)
    image, *text = out.split_with_sizes([x.size(1) for x in inputs], 1)
    if text and not attn.context_pre_only:
        return project(op, (attn.to_out[0], attn.to_add_out), (image, *text), residuals)
    return project(op, [attn.to_out[0]], [image], residuals) + text


@inlines(f"{_PROCESSOR}.__call__")
def attention(
    attn: Module,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,  # The processor ignores it.
) -> Any:
    x, text = hidden_states, encoder_hidden_states
    if not heads.has_processor(attn, _PROCESSOR) or not step.are_streams(x, text):
        return NotImplemented
    image, *rest = _attention(ops.transformer_op(x), attn, [x] if text is None else [x, text], None)
    image = attn.to_out[1](image) if on_trial() else image
    return (image, *rest) if rest else image


def _add_attention(
    op: DiffusionTransformer | None,
    attn: Module,
    inputs: Sequence[Tensor],
    residuals: Sequence[Residual],
    extras: dict[str, Any],
) -> list[Tensor]:
    count = len(residuals)
    if (
        not extras
        and runs(attn, attention)
        and heads.has_processor(attn, _PROCESSOR)
        and count == len(inputs) - bool(attn.context_pre_only)
    ):
        return _attention(op, attn, inputs, residuals)[:count]
    if len(inputs) == 1:
        return add(op, [attn(hidden_states=inputs[0], **extras)], residuals)
    changes = attn(hidden_states=inputs[0], encoder_hidden_states=inputs[1], **extras)
    return add(op, changes[:count], residuals)


def joint_block(
    block: Module,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    joint_attention_kwargs: Any = None,
) -> Any:
    streams, extras = [hidden_states, encoder_hidden_states], joint_attention_kwargs or {}
    fits, op = step.enter_block(hidden_states, encoder_hidden_states, len(temb))
    if not fits or temb.dim() != 2 or block._chunk_size is not None:
        return NotImplemented
    count = 1 if block.context_pre_only else 2  # The last block returns no text.
    found = adaptive_norms(op, (block.norm1, block.norm1_context)[:count], streams[:count], temb)
    image = found[0]
    text = found[1][0] if count == 2 else block.norm1_context(encoder_hidden_states, temb)
    residuals = [Residual(x, each[1]) for x, each in zip(streams, found, strict=False)]
    streams = _add_attention(op, block.attn, (image[0], text), residuals, extras)
    if block.use_dual_attention:
        residuals = [Residual(streams[0], image[6])]
        streams[:1] = _add_attention(op, block.attn2, [image[5]], residuals, extras)
    layers = (block.norm2, block.ff), (block.norm2_context, block.ff_context)
    vectors = [each[2:5] for each in found]
    x, *context = feed_forward.add_feed_forward(op, layers[:count], streams, vectors)
    return (context[0] if context else None), x


def _values(model: Module, latents: Tensor) -> int:
    config = model.config
    return int(latents.numel() // config.in_channels // config.patch_size**2 * model.inner_dim)


_TRANSFORMER = Block("shared modulation", step.transformer)

FAMILY = Family(
    models={
        _MODEL: Model(suits_graphs=step.graphs_pay(_values), ops=(ops.TRANSFORMER,)),
        _CONTROLNET: Model(graphed=(), ops=(ops.TRANSFORMER,)),
    },
    blocks={
        _MODEL: _TRANSFORMER,
        _CONTROLNET: _TRANSFORMER,
        "diffusers.models.attention.JointTransformerBlock": Block("joint block", joint_block),
        "diffusers.models.attention_processor.Attention": heads.block(attention, _PROCESSOR),
        **feed_forward.BLOCKS,
        **modulation.BLOCKS,
    },
)
