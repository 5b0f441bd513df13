"""A model's part of a checkpoint, and whether a saved one fits a model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from opbuild.deepcompile.checkpoint.pieces import Pieces
from opbuild.deepcompile.sharding.engine import Engine
from opbuild.errors import InputError

_SHOWN = 4


def is_object(name: str, value: Any) -> bool:
    """Whether an entry of a state dict is stored as one pickle. Extra state may change shape."""
    return name.endswith("_extra_state") or not isinstance(value, Tensor)


def entries(
    engine: Engine, model: nn.Module, left_out: Collection[str]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state dict's tensors, with shards as Pieces and each tied weight once, and the rest."""
    tensors: dict[str, Tensor] = {}
    objects: dict[str, Any] = {}
    skipped = set(left_out)
    for name, value in model.state_dict(keep_vars=True).items():
        if (index := engine.index_of.get(id(value))) is None:
            (objects if is_object(name, value) else tensors)[name] = value
        elif (param := engine.params[index]).name not in skipped and param.numel:
            tensors[name] = Pieces.of(value, param)
            skipped.add(param.name)
    return tensors, objects


def buffers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in tensors.items() if not isinstance(value, Pieces)}


def to_write(tensors: Mapping[str, Tensor], rank: int) -> dict[str, Tensor]:
    """Offered every rank's buffers, torch would take some from each, and so mix their states."""
    return {name: value for name, value in tensors.items() if isinstance(value, Pieces) or not rank}


def shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in tensors.items()}


def saved_dtype(metadata: Metadata, name: str) -> torch.dtype | None:
    saved = metadata.state_dict_metadata.get(f"model.{name}")
    return saved.properties.dtype if isinstance(saved, TensorStorageMetadata) else None


def check_fit(
    contents: Mapping[str, Any],
    metadata: Metadata,
    tensors: Mapping[str, Tensor],
    objects: Mapping[str, Any],
) -> None:
    saved = {**contents["shapes"], **dict.fromkeys(contents["objects"], "extra state")}
    ours: dict[str, Any] = {**shapes(tensors), **dict.fromkeys(objects, "extra state")}
    for name, tensor in tensors.items():
        dtype = saved_dtype(metadata, name) or tensor.dtype
        if dtype != tensor.dtype and not (dtype.is_floating_point and tensor.is_floating_point()):
            saved[name], ours[name] = dtype, tensor.dtype
    if wrong := [name for name in {**ours, **saved} if saved.get(name) != ours.get(name)]:
        lines = "".join(
            f"  {name}: {saved.get(name, 'absent')} there, {ours.get(name, 'absent')} here\n"
            for name in wrong[:_SHOWN]
        )
        raise InputError(
            f"The checkpoint is of another model: {len(wrong)} tensors differ.\n{lines}"
            "  Nothing was loaded. Build the model as it was when it was saved."
        )


def fingerprints(engine: Engine, names: Collection[str]) -> dict[str, int]:
    """For each parameter, a number that depends neither on its sharding nor on fp32 or bf16."""
    if not names:
        return {}
    wanted = set(names)
    ours = {
        (param.name, offsets): int(part.bfloat16().view(torch.int16).sum(dtype=torch.int64))
        for param in engine.params
        if param.name in wanted
        for offsets, part in Pieces.of(param.shard, param).parts.items()
    }
    boxes = {}  # replicas report the same ones
    for theirs in engine.peers.exchange("the frozen weights' fingerprints", ours):
        boxes.update(theirs)
    sums = {param.name: 0 for param in engine.params if param.name in wanted}
    for (name, _), value in boxes.items():
        sums[name] += value
    return sums


def check_left_out(engine: Engine, saved: Mapping[str, int]) -> None:
    ours = fingerprints(engine, saved)
    if wrong := [name for name in saved if ours.get(name) != saved[name]]:
        raise InputError(
            f"The checkpoint holds only trainable parameters, and {len(wrong)} frozen ones are "
            f"not as they were when it was saved: {', '.join(wrong[:_SHOWN])}.\n"
            "  Nothing was loaded. Load the same base model first, as with load_pretrained()."
        )
