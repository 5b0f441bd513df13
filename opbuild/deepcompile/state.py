"""Whole tensors out of a sharded model, and into it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from opbuild.deepcompile.directory import engine_of, find_engine


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """Return the unsharded model's `state_dict()`, on the CPU. Every rank must call it.

    With `rank0_only`, the other ranks get an empty dict and spare their memory.
    """
    engine = engine_of(model)
    engine.lost_writes.check()
    engine.agree("full_state_dict()")
    wanted = engine.peers.rank == 0 or not rank0_only
    state = model.state_dict(keep_vars=True)
    wholes: dict[int, Tensor] = {}  # tied weights stay one tensor
    with torch.no_grad():
        for param in engine.params:
            whole = engine.peers.all_gather(param.shard.detach())
            if wanted:
                wholes[id(param.shard)] = (
                    whole[: param.numel].view(param.shape).to("cpu", copy=True)
                )
    if not wanted:
        return {}
    for name, value in state.items():
        if isinstance(value, Tensor):
            state[name] = (
                wholes[id(value)] if id(value) in wholes else value.detach().to("cpu", copy=True)
            )
    return state


def cut_whole_tensors(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook by which `load_state_dict` takes an unsharded model's tensors as well as shards."""
    for name, shard in module._parameters.items():
        value = state.get(prefix + name)
        if shard is None or not isinstance(value, Tensor) or not (engine := find_engine(shard)):
            continue
        param = engine.params[engine.index_of[id(shard)]]
        if tuple(value.shape) == param.shape:
            state[prefix + name] = param.cut(value, engine.peers.rank, engine.peers.world)
