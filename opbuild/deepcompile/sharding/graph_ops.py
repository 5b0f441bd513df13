"""The ops that stand for a weight until the passes lower them, and the one that opens a graph.

They have real implementations too, for graphs that our backend never sees: a user's own
`torch.compile`, or the body of a `torch.cond`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild.deepcompile.planning.footprint import Footprint
from opbuild.deepcompile.sharding.engine import running
from opbuild.deepcompile.sharding.registry import locate

_footprints: dict[str, Footprint] = {}


def remember(footprint: Footprint) -> str:
    key = footprint.key()
    _footprints.setdefault(key, footprint)
    return key


def _gather(shard: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    engine, index = locate(shard)
    return engine.gather(index).clone()  # a compiler may write over it, and the runtime may keep it


def _scatter(grad: Tensor, shard: Tensor) -> Tensor:
    engine, index = locate(shard)
    engine.reduce(index, grad)
    return torch.zeros_like(shard)


def _enter(
    key: str,
    backward: bool,
    shards: Sequence[Tensor],
    slots: Sequence[int],
    values: Sequence[int],
    device: torch.device,
) -> Tensor:
    found = [locate(shard) for shard in shards]
    engine = found[0][0] if found else running.get()
    if engine is not None:
        params = {slot: index for slot, (_, index) in zip(slots, found, strict=True)}
        if backward:
            engine.enter_backward(_footprints[key], params)
        else:
            engine.enter_forward(_footprints[key], params, tuple(values))
    return _token(device)


def _token(device: torch.device) -> Tensor:
    return torch.empty((), dtype=torch.uint8, device=device)


def _save_shard(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return torch.ops.opbuild_dc.scatter(grad, *ctx.saved_tensors), None, None


_library = torch.library.Library("opbuild_dc", "DEF")


def _define(schema: str, real: Any, fake: Any) -> None:
    name = _library.define(schema, tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag))
    _library.impl(name, torch.compiler.disable(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"opbuild_dc::{name}", fake, lib=_library)


_define(
    "gather(Tensor shard, int[] shape, ScalarType dtype) -> Tensor",
    _gather,
    lambda shard, shape, dtype: shard.new_empty(shape, dtype=dtype),
)
_define("scatter(Tensor grad, Tensor shard) -> Tensor", _scatter, lambda _, s: torch.empty_like(s))
_define(
    "enter(str key, bool backward, Tensor[] shards, int[] slots, SymInt[] values, Device device)"
    " -> Tensor",
    _enter,
    lambda *arguments: _token(arguments[-1]),
)
torch.library.register_autograd(
    "opbuild_dc::gather", _gather_backward, setup_context=_save_shard, lib=_library
)
torch.fx.node.has_side_effect(torch.ops.opbuild_dc.enter.default)
