"""FLUX.1, with its Kontext, Fill, Control and ControlNet variants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from opbuild.models.families.dit import attention as heads
from opbuild.models.families.dit import feed_forward, modulation, step
from opbuild.models.families.dit.linear import Residual, add, clipped, linear, project, run
from opbuild.models.families.dit.modulation import adaptive_norms
from opbuild.models.families.family import Block, Family, Model
from opbuild.models.fused.forward import inlines, is_stock, is_untouched, runs, wraps_stock
from opbuild.models.fused.layers import Module
from opbuild.models.fused.library_code import code_of
from opbuild.models.fused.ops import TRANSFORMER, transformer_op
from opbuild.models.fused.trial import on_trial
from opbuild.plugin.selection import get_accelerator

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer, Linear

_FLUX = "diffusers.models.transformers.transformer_flux.Flux"
_CONTROLNET = "diffusers.models.controlnets.controlnet_flux.FluxControlNetModel"
_PROCESSOR = f"{_FLUX}AttnProcessor"

_paired = WeakTensorKeyDictionary()
"""Whether a rotary table holds each pair's value twice, which only the op assumes."""


def _is_paired(table: Tensor) -> bool:
    """A table from elsewhere costs one wait for the device."""
    if table not in _paired:
        if get_accelerator().is_capturing():
            return False
        _paired[table] = torch.equal(table[:, ::2], table[:, 1::2])
    return bool(_paired[table])


@wraps_stock
def positions(module: Module, *args: Any, **kwargs: Any) -> Any:
    """Vouches for the tables of the library's own code. Unchecked code has its first ones read."""
    tables, code = type(module).forward(module, *args, **kwargs), code_of(type(module))
    if not code.replaced and is_untouched(module):
        if code.is_checked or code.agreed:
            _paired.update(dict.fromkeys(tables, True))
        elif all(map(_is_paired, tables)):
            code.agreed.add("paired")
    return tables


def _tables(rotary: Any, streams: Sequence[heads.Stream], size: int) -> Sequence[Any] | None:
    """Each stream's rows of the op's table, or None if the op cannot take these."""
    if rotary is None:
        return [None] * len(streams)
    x, lengths = streams[0].x, [stream.x.size(1) for stream in streams]
    if not all(
        heads.is_table(each, x, (sum(lengths), size)) and _is_paired(each) for each in rotary
    ):
        return None
    return step.once(heads.pairs_table, *rotary).split_with_sizes(lengths)


def _turned(x: Tensor, rotary: Any) -> Tensor:
    cos, sin = (table[None, :, None].to(x.device) for table in rotary)
    even, odd = torch.unflatten(x, -1, (-1, 2)).unbind(-1)
    turned: Tensor = x * cos + torch.stack([-odd, even], dim=-1).flatten(3) * sin
    return turned.to(x.dtype)


def _attend(
    op: DiffusionTransformer | None,
    attn: Module,
    inputs: Sequence[Tensor],
    rotary: Any,
    mask: Any = None,
    *beside: Linear,
) -> list[Tensor]:
    """The attention over the image, with the text before it; then the results of other work."""
    size, packed = attn.head_dim, attn.fused_projections
    streams = [heads.added_stream(attn, text, packed) for text in inputs[1:]]
    streams.append(heads.own_stream(attn, inputs[0], packed))
    if op and heads.have_plain_norms(streams, size) and (tables := _tables(rotary, streams, size)):
        q, k, v, *others = heads.fused_heads(op, streams, tables, *beside)
    else:
        pieces = [heads.called_heads(s, lambda y: y.unflatten(-1, (-1, size))) for s in streams]
        q, k, v = map(heads.joined, zip(*pieces, strict=True))
        q, k = (q, k) if rotary is None else (_turned(q, rotary), _turned(k, rotary))
        q, k, v = (each.flatten(2) for each in (q, k, v))
        others = run(op, beside) if op else []
    return [heads.attend(attn.processor, (q, k, v), size, mask), *others]


def _joint_attention(
    op: DiffusionTransformer | None,
    attn: Module,
    inputs: Sequence[Tensor],
    rotary: Any,
    mask: Any,
    residuals: Sequence[Residual] | None,
) -> list[Tensor]:
    (out,) = _attend(op, attn, inputs, rotary, mask)
    text, image = out.split_with_sizes([inputs[1].size(1), inputs[0].size(1)], 1)
    return project(op, (attn.to_out[0], attn.to_add_out), (image, text), residuals)


def _takes(attn: Module, text: Tensor | None) -> bool:
    return heads.has_processor(attn, _PROCESSOR) and (
        (text is None) == (attn.added_kv_proj_dim is None)
    )


@inlines(f"{_PROCESSOR}.__call__")
def attention(
    attn: Module,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    image_rotary_emb: Any = None,
    *,
    ip_hidden_states: Any = None,  # Only an IP-Adapter's processor reads these two.
    ip_adapter_masks: Any = None,
) -> Any:
    x, text = hidden_states, encoder_hidden_states
    if not _takes(attn, text) or not step.are_streams(x, text):
        return NotImplemented
    op = transformer_op(x)
    if text is None:
        return _attend(op, attn, [x], image_rotary_emb, attention_mask)[0]
    image, text = _joint_attention(op, attn, (x, text), image_rotary_emb, attention_mask, None)
    return (attn.to_out[1](image) if on_trial() else image), text


def double_block(
    block: Module,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> Any:
    streams, attn = (hidden_states, encoder_hidden_states), block.attn
    fits, op = step.enter_block(*streams, len(temb))
    if not fits or temb.dim() != 2:
        return NotImplemented
    image, text = adaptive_norms(op, (block.norm1, block.norm1_context), streams, temb)
    residuals = Residual(hidden_states, image[1]), Residual(encoder_hidden_states, text[1])
    from_adapter: list[Tensor] = []
    if not joint_attention_kwargs and runs(attn, attention) and _takes(attn, text[0]):
        sums = _joint_attention(op, attn, (image[0], text[0]), image_rotary_emb, None, residuals)
    else:
        change, text_change, *from_adapter = attn(
            hidden_states=image[0],
            encoder_hidden_states=text[0],
            image_rotary_emb=image_rotary_emb,
            **joint_attention_kwargs or {},
        )
        sums = add(op, (change, text_change), residuals)
    layers = (block.norm2, block.ff), (block.norm2_context, block.ff_context)
    x, context = feed_forward.add_feed_forward(op, layers, sums, (image[2:], text[2:]))
    return clipped(context), (x + from_adapter[0] if from_adapter else x)


def _rejoined(text: Tensor, image: Tensor) -> Tensor:
    """The joint sequence, which is not copied if the last block has just split it."""
    batch, length, width = text.shape
    total = length + image.size(1)
    if (
        not on_trial()
        and text.stride() == image.stride() == (total * width, width, 1)
        and image.size(2) == width
        and text.untyped_storage() is image.untyped_storage()
        and image.storage_offset() == text.storage_offset() + length * width
    ):
        return text.as_strided((batch, total, width), text.stride())
    return torch.cat([text, image], dim=1)


def single_block(
    block: Module,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> Any:
    fits, op = step.enter_block(hidden_states, encoder_hidden_states, len(temb))
    if not fits or temb.dim() != 2:
        return NotImplemented
    x, attn, act = _rejoined(encoder_hidden_states, hidden_states), block.attn, block.act_mlp
    ((normed, gate),) = adaptive_norms(op, [block.norm], [x], temb)
    mlp = None
    if op and is_stock(act, "torch.nn.modules.activation.GELU") and act.approximate == "tanh":
        mlp = linear(op, block.proj_mlp, normed, gelu=True)
    if mlp and not joint_attention_kwargs and runs(attn, attention) and _takes(attn, None):
        attended, hidden = _attend(op, attn, [normed], image_rotary_emb, None, mlp)
    else:
        hidden = run(op, [mlp])[0] if op and mlp else act(block.proj_mlp(normed))
        attended = attn(
            hidden_states=normed, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {}
        )
    (x,) = project(op, [block.proj_out], [attended], [Residual(x, gate)], tail=hidden)
    x, length = clipped(x), encoder_hidden_states.size(1)
    return x[:, :length], x[:, length:]


_TRANSFORMER = Block("shared modulation", step.transformer)
_SUITS = step.graphs_pay(lambda model, latents: latents.shape[:-1].numel() * model.inner_dim)

FAMILY = Family(
    models={
        f"{_FLUX}Transformer2DModel": Model(suits_graphs=_SUITS, ops=(TRANSFORMER,)),
        _CONTROLNET: Model(graphed=(), ops=(TRANSFORMER,)),
    },
    blocks={
        f"{_FLUX}Transformer2DModel": _TRANSFORMER,
        _CONTROLNET: _TRANSFORMER,
        f"{_FLUX}PosEmbed": Block("rotary table", positions),
        f"{_FLUX}TransformerBlock": Block("double block", double_block),
        f"{_FLUX}SingleTransformerBlock": Block("single block", single_block),
        f"{_FLUX}Attention": heads.block(attention, _PROCESSOR),
        **feed_forward.BLOCKS,
        **modulation.BLOCKS,
    },
)
