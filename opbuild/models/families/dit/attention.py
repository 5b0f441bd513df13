"""Queries, keys and values of one or two streams, and the attention over them.

The processor stays the user's choice. Attention is fused while it is the family's default one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from opbuild.models.families.dit.linear import linear, run
from opbuild.models.families.dit.step import DISPATCH, default_backend_is_native
from opbuild.models.families.family import Block
from opbuild.models.fused import ops
from opbuild.models.fused.forward import class_path, is_stock, stock_name
from opbuild.models.fused.layers import Module, is_inactive

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer, Linear

_RMS_NORMS = ("torch.nn.modules.normalization.RMSNorm", "diffusers.models.normalization.RMSNorm")


class Stream(NamedTuple):
    """Some of the query, key and value of one input."""

    x: Tensor
    layers: Sequence[Module]
    """One for each, or one for all after `fuse_qkv_projections`."""
    norms: Sequence[Module | None]
    """One for each."""


def own_stream(attn: Module, x: Tensor, packed: bool = False) -> Stream:
    layers = (attn.to_qkv,) if packed else (attn.to_q, attn.to_k, attn.to_v)
    return Stream(x, layers, (attn.norm_q, attn.norm_k, None))


def added_stream(attn: Module, x: Tensor, packed: bool = False) -> Stream:
    layers = (attn.to_added_qkv,) if packed else (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)
    return Stream(x, layers, (attn.norm_added_q, attn.norm_added_k, None))


def has_processor(attn: Module, name: str) -> bool:
    """Whether this processor would run, on one device, with nothing after the last projection."""
    processor = attn.processor
    _, *dropouts = attn._modules.get("to_out") or [None]
    return (
        stock_name(type(processor), "__call__") == name
        and getattr(processor, "_parallel_config", None) is None
        and all(map(is_inactive, dropouts))
    )


def block(fused: Callable[..., Any], processor: str, masks_keys: bool = False) -> Block:
    """The record of an attention module whose fused forward restates this processor."""
    return Block(
        "attention",
        fused,
        aside=partial(_other_processor, processor),
        head_size=lambda attn: attn.inner_dim // attn.heads,
        masks_keys=masks_keys,
    )


def _other_processor(name: str, attn: Module) -> str | None:
    if has_processor(attn, name):
        return None
    kind = type(attn.processor)
    if class_path(kind) != name:
        return f"its processor is {kind.__name__}"
    return "its processor is patched or parallel, or its dropout is active"


def have_plain_norms(streams: Sequence[Stream], size: int) -> bool:
    """Whether every norm is an RMSNorm over so many columns, whose work the op may do."""
    return all(
        norm is None or _is_plain(norm, stream.x, size)
        for stream in streams
        for norm in stream.norms
    )


def _is_plain(norm: Module, x: Tensor, size: int) -> bool:
    name = class_path(type(norm))
    return (
        name in _RMS_NORMS
        and is_stock(norm, name)
        and (weight := norm.weight) is not None
        and norm.eps is not None
        and vars(norm).get("bias") is norm._parameters.get("bias") is None
        and weight.shape == (size,)
        and ops.are_plain(x, weight)
    )


def linears_of(op: DiffusionTransformer, stream: Stream, table: Tensor | None) -> list[Linear]:
    """The stream's projections. The first two are turned by the rotary table, if there is one."""
    x, layers, norms = stream
    epilogues: list[dict[str, Any]] = [
        {} if norm is None else {"norm": norm.weight, "eps": norm.eps} for norm in norms
    ]
    for epilogue in epilogues[:2]:
        epilogue["rotary"] = table
    if len(layers) == len(norms):
        return [linear(op, layer, x, **each) for layer, each in zip(layers, epilogues, strict=True)]
    whole, count = linear(op, layers[0], x), len(norms)
    if whole.weight is None:
        pieces = zip(whole.x.chunk(count, 2), epilogues, strict=True)
        return [op.Linear(piece, **each) for piece, each in pieces]
    biases = [None] * count if whole.bias is None else whole.bias.chunk(count)
    rows = zip(whole.weight.chunk(count), biases, epilogues, strict=True)
    return [op.Linear(x, weight, bias, **each) for weight, bias, each in rows]


def fused_heads(
    op: DiffusionTransformer,
    streams: Sequence[Stream],
    tables: Sequence[Tensor | None],
    *beside: Linear,
) -> list[Tensor]:
    """The joint sequence's query, key and value, then the results of other work in that launch."""
    work = [linears_of(op, stream, table) for stream, table in zip(streams, tables, strict=True)]
    if len(work) == 1:
        return run(op, [*work[0], *beside])
    x, lengths = streams[0].x, [stream.x.size(1) for stream in streams]
    joint = [x.new_empty(x.size(0), sum(lengths), each.width) for each in work[0]]
    places = zip(*(each.split_with_sizes(lengths, 1) for each in joint), strict=True)
    placed = [
        each._replace(out=out)
        for linears, outs in zip(work, places, strict=True)
        for each, out in zip(linears, outs, strict=True)
    ]
    return joint + run(op, [*placed, *beside])[len(placed) :]


def called_heads(stream: Stream, view: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """The stream's projections by calls of its layers. Each norm takes this view of its input."""
    x, layers, norms = stream
    results = [layer(x) for layer in layers]
    pieces = results if len(layers) == len(norms) else results[0].chunk(len(norms), dim=-1)
    return [
        view(y) if norm is None else norm(view(y)) for y, norm in zip(pieces, norms, strict=True)
    ]


def joined(pieces: Sequence[Tensor], dim: int = 1) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim=dim)


def sdpa(heads: Sequence[Tensor], count: int, mask: Tensor | None = None) -> Tensor:
    """What torch's attention gives for `[batch, length, count * size]`."""
    q, k, v = heads
    return ops.attend(q, k, v, count, mask, False, None, by_torch=ops.sdpa_kernel_was_chosen())


def attend(processor: Any, heads: Sequence[Tensor], size: int, mask: Any = None) -> Tensor:
    """What diffusers' dispatcher gives for `[batch, length, heads * size]`."""
    q = heads[0]
    backend = processor._attention_backend
    if backend is None and default_backend_is_native() and (mask is None or mask.dim() == 4):
        return sdpa(heads, q.size(2) // size, mask)
    q, k, v = (each.contiguous().unflatten(2, (-1, size)) for each in heads)
    out: Tensor = sys.modules[DISPATCH].dispatch_attention_fn(
        q, k, v, attn_mask=mask, backend=backend
    )
    return out.flatten(2, 3).to(q.dtype)


def pairs_table(cos: Tensor, sin: Tensor) -> Tensor:
    """The op's rotary table, from two that give each pair's value twice."""
    return torch.stack((cos[..., ::2], sin[..., 1::2]), -1).float().flatten(0, -3)


def is_table(table: Any, x: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether this is an ordinary tensor of that shape on x's device."""
    return (
        type(table) is Tensor
        and table.shape == shape
        and table.device == x.device
        and not table.requires_grad
    )
