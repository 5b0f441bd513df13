"""diffusers' `FeedForward` with a tanh GELU, which every family here uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor

from opbuild.models.families.dit.linear import Residual, add, linear, project, run
from opbuild.models.families.dit.modulation import Modulated, normalise
from opbuild.models.families.family import Block
from opbuild.models.fused.forward import inlines, is_inlined, runs, stock_name
from opbuild.models.fused.layers import Module, is_inactive
from opbuild.models.fused.ops import transformer_op

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer

_GELU = "diffusers.models.activations.GELU"


def _objection(block: Module) -> str | None:
    first, *rest = block.net
    if len(rest) == 2 and stock_name(type(first)) == _GELU and first.approximate == "tanh":
        return None
    return "it is not a tanh GELU, dropout and projection"


def _is_plain(block: Module) -> bool:
    if _objection(block):
        return False
    first, dropout, _ = block.net
    return is_inlined(first, _GELU) and "gelu" not in vars(first) and is_inactive(dropout)


@inlines(f"{_GELU}.forward")
def feed_forward(block: Module, hidden_states: Tensor) -> Any:
    if hidden_states.dim() != 3 or not _is_plain(block):
        return NotImplemented
    if op := transformer_op(hidden_states):
        return _fused(op, [block], [hidden_states], None)[0]
    first, dropout, last = block.net
    return last(dropout(F.gelu(first.proj(hidden_states), approximate="tanh")))


def _fused(
    op: DiffusionTransformer,
    blocks: Sequence[Module],
    inputs: Sequence[Tensor],
    residuals: Sequence[Residual] | None,
) -> list[Tensor]:
    firsts, _, lasts = zip(*(block.net for block in blocks), strict=True)
    pairs = zip(firsts, inputs, strict=True)
    hidden = run(op, [linear(op, first.proj, x, gelu=True) for first, x in pairs])
    return project(op, lasts, hidden, residuals)


def add_feed_forward(
    op: DiffusionTransformer | None,
    layers: Sequence[tuple[Module, Module]],
    streams: Sequence[Tensor],
    vectors: Sequence[Sequence[Tensor]],
    in_float: bool = False,
) -> list[Tensor]:
    """A block's second half. Each stream has a norm and an MLP, and a shift, scale and gate."""
    norms, blocks = zip(*layers, strict=True)
    rows = list(zip(norms, streams, vectors, strict=True))
    modulated = [Modulated(norm, x, scale, shift) for norm, x, (shift, scale, _) in rows]
    inputs = normalise(op, modulated, in_float)
    residuals = [Residual(x, gate) for _, x, (_, _, gate) in rows]
    if op and all(runs(block, feed_forward) and _is_plain(block) for block in blocks):
        return _fused(op, blocks, inputs, residuals)
    return add(op, [block(x) for block, x in zip(blocks, inputs, strict=True)], residuals)


BLOCKS = {
    "diffusers.models.attention.FeedForward": Block("feed-forward", feed_forward, "net", _objection)
}
