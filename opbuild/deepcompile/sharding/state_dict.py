"""Whole tensors out of a sharded model, and into it."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from opbuild import _torch
from opbuild.deepcompile.sharding.lending import engine_in, gather_whole, params_in
from opbuild.deepcompile.sharding.registry import engine_of, find_engine, param_of
from opbuild.errors import InputError, UnsupportedError

_OWNER = "opbuild_rank_and_world"


class _LocalShard(Tensor):
    """A shard in a state dict. torch.distributed.checkpoint would take a plain tensor to be the
    same on all ranks, and keep one rank's."""

    __torch_function__ = _torch.disabled_torch_function

    def __create_write_items__(self, fqn: str, _: object) -> NoReturn:
        raise UnsupportedError(
            f"'{fqn}' is one rank's shard, and the other ranks' would be lost.\n"
            "  Use opbuild.deepcompile.save_checkpoint(), or save full_state_dict(model)."
        )

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone().as_subclass(_LocalShard)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """Return the unsharded model's `state_dict()`, on the CPU. Every rank must call it.

    With `rank0_only`, the other ranks get an empty dict and spare their memory.
    """
    # A model in its own right may be part of the sharded one, as after peft's merge_and_unload().
    engine = (hasattr(model, "save_pretrained") and engine_in(model)) or engine_of(model)
    engine.lost_writes.check()
    engine.agree("full_state_dict()")
    wanted = engine.peers.rank == 0 or not rank0_only
    state = model.state_dict(keep_vars=True)
    wholes: dict[int, Tensor] = {}  # tied weights stay one tensor
    with torch.no_grad():
        for param in params_in(model):
            whole = gather_whole(param)
            if wanted:
                wholes[id(param.parameter)] = whole.to("cpu", copy=True)
    if not wanted:
        return {}
    for metadata in getattr(state, "_metadata", {}).values():
        metadata.pop(_OWNER, None)
    for name, value in state.items():
        if isinstance(value, Tensor):
            state[name] = (
                wholes[id(value)] if id(value) in wholes else value.detach().to("cpu", copy=True)
            )
    return state


def label_shards(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
) -> None:
    """A hook by which `state_dict` says whose shards it holds."""
    for name, shard in module._parameters.items():
        if shard is None or not (engine := find_engine(shard)) or engine.peers.world == 1:
            continue
        if engine.split.mesh is not None:
            continue  # a DTensor says so itself
        metadata[_OWNER] = (engine.peers.rank, engine.peers.world)
        if type(value := state.get(prefix + name)) is Tensor:
            state[prefix + name] = value.as_subclass(_LocalShard)


def cut_whole_tensors(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """A hook by which `load_state_dict` takes an unsharded model's tensors as well as shards."""
    for name, shard in module._parameters.items():
        value = state.get(prefix + name)
        if shard is None or not isinstance(value, Tensor) or not (engine := find_engine(shard)):
            continue
        param = param_of(shard)
        ours = (engine.peers.rank, engine.peers.world)
        if isinstance(value, DTensor):
            if param.dtensor is None:
                state[prefix + name] = param.cut(value.full_tensor())
        elif tuple(value.shape) == param.shape:
            state[prefix + name] = param.wrap(param.cut(value).to(shard.device))
        elif (theirs := metadata.get(_OWNER, ours)) != ours:
            raise InputError(
                f"'{prefix}{name}' is the shard of rank {theirs[0]} of {theirs[1]}, and this is "
                f"rank {ours[0]} of {ours[1]}.\n"
                "  Save with save_checkpoint() or full_state_dict(), which hold whole tensors."
            )
