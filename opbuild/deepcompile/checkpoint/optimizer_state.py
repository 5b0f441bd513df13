"""An optimizer's part of a checkpoint.

State with a value for each element of a parameter is stored as a tensor in the parameter's shape.
The rest, such as step counts and Adafactor's factors, is pickled whole in the optimizer's layout.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

from opbuild import _torch
from opbuild.deepcompile.checkpoint.model_state import saved_dtype
from opbuild.deepcompile.checkpoint.pieces import Pieces
from opbuild.deepcompile.optim.state import elementwise_keys
from opbuild.deepcompile.optim.step import can_step_in_chunks
from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.params import Param
from opbuild.deepcompile.sharding.registry import param_of
from opbuild.errors import InputError

_TENSOR = "opbuild.tensor"  # marks a dict that stands for a tensor: no class of ours is pickled


def on_device(tensor: Tensor) -> dict[str, Any]:
    return {_TENSOR: tensor.cpu()}


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside a wrapper such as accelerate's."""
    inner = getattr(optimizer, "optimizer", None)
    return unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


def _groups(engine: Engine, optimizer: Optimizer) -> list[list[Param]]:
    groups = [group["params"] for group in optimizer.param_groups]
    if any(id(shard) not in engine.index_of for group in groups for shard in group):
        raise InputError(
            "The optimizer has parameters that are not this model's.\n"
            "  Give them an optimizer of their own, and save its state_dict() as `extra`."
        )
    return [[param_of(shard) for shard in group] for group in groups]


def describe(engine: Engine, optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, Any]]:
    """The element-wise state by parameter name, and the layout. Every rank must call it."""
    optimizer = unwrapped(optimizer)
    entries: dict[str, Any] = {}
    groups, elementwise, rest = [], {}, {}
    for group, params in zip(optimizer.param_groups, _groups(engine, optimizer), strict=True):
        groups.append({**group, "params": [param.name for param in params]})
        for param in params:
            if not (state := optimizer.state.get(param.parameter)) or not param.numel:
                continue
            if keys := elementwise_keys(optimizer, param.parameter):
                entries[param.name] = {key: Pieces.of(state[key], param) for key in keys}
            elementwise[param.name] = {key: state[key].dtype for key in keys}
            rest[param.name] = {key: value for key, value in state.items() if key not in keys}
    kind = type(optimizer).__name__
    engine.peers.agree(f"the state of {kind}", elementwise)
    digest = _digest(rest)
    rest = _torch.tree_map_only(Tensor, _packed, rest)
    layout = {"kind": kind, "groups": groups, "elementwise": elementwise, "rest": rest}
    # Such as the scales of an 8-bit optimizer's blocks. They cannot be cut anew.
    if len(set(engine.peers.exchange(f"the state of {kind}", digest))) > 1:
        layout["rest_by_rank"] = engine.peers.exchange(f"the state of {kind}", rest)
    return entries, layout


def _packed(tensor: Tensor) -> Any:
    if isinstance(tensor, DTensor):
        dim = getattr(tensor.placements[-1], "dim", None)
        return {**on_device(tensor.full_tensor()), "dim": dim}
    return tensor if tensor.is_cpu else on_device(tensor)


def _unpacked(value: Any, shard: Tensor) -> Any:
    if not _is_packed(value):
        return value
    tensor = value[_TENSOR].to(shard.device)
    if "dim" not in value or not isinstance(shard, DTensor):
        return tensor
    last = Replicate() if value["dim"] is None else Shard(value["dim"])
    placements = [*[Replicate()] * (shard.device_mesh.ndim - 1), last]
    return distribute_tensor(tensor, shard.device_mesh, placements, src_data_rank=None)


def _is_packed(value: Any) -> bool:
    return isinstance(value, dict) and _TENSOR in value


def _digest(rest: Any) -> bytes:
    """Of the values alone: a pickle also shows which objects are shared."""
    digest = hashlib.blake2b()
    for leaf in _torch.tree_leaves(rest):
        if isinstance(leaf, (Tensor, int, float, str)) and not isinstance(leaf, DTensor):
            digest.update(repr(leaf.tolist() if isinstance(leaf, Tensor) else leaf).encode())
    return digest.digest()


class Restorer:
    """Checks a saved layout, and holds the state that is read until `install`."""

    def __init__(
        self, engine: Engine, given: Optimizer, layout: Mapping[str, Any], metadata: Metadata
    ) -> None:
        self.engine, self.optimizer, self.layout = engine, unwrapped(given), layout
        groups = _groups(engine, self.optimizer)
        self._check({type(given).__name__, type(self.optimizer).__name__}, groups)
        rest = self._rest()
        # Under a budget, state starts off the device. The next step brings in what has room.
        offload = engine.planner.strict and can_step_in_chunks(self.optimizer)
        self.entries: dict[str, Any] = {}
        self.states: dict[Tensor, dict[str, Any]] = {}
        for group, params in zip(layout["groups"], groups, strict=True):
            for param in (param for param in params if param.name in rest):
                state = self.states[param.parameter] = _restored(rest[param.name], param, group)
                for key, dtype in layout["elementwise"][param.name].items():
                    follows = dtype == saved_dtype(metadata, param.name)
                    state[key] = self._blank(
                        param, param.parameter.dtype if follows else dtype, offload
                    )
                    pieces = Pieces.of(state[key], param)
                    self.entries.setdefault(param.name, {})[key] = pieces

    def _check(self, kinds: set[str], groups: list[list[Param]]) -> None:
        ours = [[param.name for param in params] for params in groups]
        saved = [group["params"] for group in self.layout["groups"]]
        if self.layout["kind"] not in kinds or saved != ours:
            raise InputError(
                f"The checkpoint's {self.layout['kind']} has groups of {list(map(len, saved))} "
                f"parameters, and this {type(self.optimizer).__name__} has "
                f"{list(map(len, ours))}, or other ones.\n"
                "  Nothing was loaded. Build the optimizer as it was when it was saved."
            )

    def _rest(self) -> Any:
        peers, by_rank = self.engine.peers, self.layout.get("rest_by_rank")
        if by_rank and len(by_rank) != peers.world:
            raise InputError(
                f"The checkpoint's {self.layout['kind']} has state of each rank's own, which "
                f"cannot be cut for {peers.world} ranks.\n"
                f"  Nothing was loaded. Resume with {len(by_rank)} ranks, or without the optimizer."
            )
        return by_rank[peers.rank] if by_rank else self.layout["rest"]

    def _blank(self, param: Param, dtype: torch.dtype, offload: bool) -> Tensor:
        return self.engine.states.blank(self.engine.index_of[id(param.shard)], dtype, offload)

    def install(self) -> None:
        self.optimizer.state.clear()
        self.optimizer.state.update(self.states)
        for group, saved in zip(self.optimizer.param_groups, self.layout["groups"], strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})
        self.engine.states.observe(self.optimizer, [])


def _restored(rest: dict[str, Any], param: Param, group: Mapping[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = _torch.tree_map(
        lambda value: _unpacked(value, param.parameter), rest, is_leaf=_is_packed
    )
    # As torch's load_state_dict does, for a checkpoint that was written on the CPU.
    if isinstance(state.get("step"), Tensor) and (group.get("fused") or group.get("capturable")):
        state["step"] = state["step"].to(param.parameter.device)
    return state
