"""A model's parameters, one for each identity, and their flat shards."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from opbuild import _torch
from opbuild.deepcompile.sharding.mesh import Split
from opbuild.errors import InputError, UnsupportedError

SHARDS = "_deepcompile_shards"
"""The attribute that holds a module's flat shards, where its parameters are DTensors."""


@dataclass(eq=False)
class Param:
    name: str
    shard: nn.Parameter  # the whole parameter, until the model is sharded
    shape: tuple[int, ...]
    dtype: torch.dtype  # of the gathered weight
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    split: Split = field(default_factory=Split)
    dtensor: Any = None  # what `fully_shard` shows in the shard's place

    @property
    def parameter(self) -> Tensor:
        """What the model's `parameters()` and its optimizers hold."""
        return self.shard if self.dtensor is None else cast(Tensor, self.dtensor)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_replicated(self) -> bool:
        """A DTensor cannot split a scalar."""
        return self.split.mesh is not None and not self.shape

    @property
    def shard_numel(self) -> int:
        """The same on every rank. A DTensor's parts end where a row does."""
        rows = self.shape[0] if self.split.mesh is not None and self.shape else self.numel
        return -(-rows // self.split.world) * (self.numel // rows) if self.numel else 1

    @property
    def span(self) -> tuple[int, int]:
        """The elements of the flattened whole that this rank holds."""
        start = 0 if self.is_replicated else self.split.rank * self.shard_numel
        return min(start, self.numel), min(start + self.shard_numel, self.numel)

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor of this shape, flat and padded with zeros."""
        return self.pad(whole.detach().reshape(-1)[slice(*self.span)])

    def pad(self, part: Tensor) -> Tensor:
        flat = part.new_zeros(self.shard_numel)
        flat[: part.numel()] = part.reshape(-1)
        return flat

    def rewrite_tables(self) -> None:
        """torch 2.11's guards skip a tensor's `requires_grad` while its dict is unchanged."""
        for module, _ in self.owners:
            table = vars(module).get(SHARDS, module._parameters)
            entries = dict(table)
            table.clear()
            table.update(entries)

    def wrap(self, flat: Tensor) -> Tensor:
        """A flat, padded tensor in the form of `parameter`, over the same memory."""
        return flat if self.dtensor is None else with_local(self.dtensor, flat)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or a plain tensor itself."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def with_local(like: Tensor, flat: Tensor) -> Tensor:
    """A tensor that is split as `like` is, and whose part here is the head of `flat`."""
    if not isinstance(like, DTensor):
        return flat
    part = local(like)
    return DTensor(flat[: part.numel()].view(part.shape), like._spec, requires_grad=False)


def find_params(model: nn.Module, compute_dtype: torch.dtype | None) -> list[Param]:
    """Refuses what cannot be sharded, before anything has changed."""
    found: dict[int, Param] = {}
    for path, module in model.named_modules():
        _check_module(path, module)
        for attribute, value in module._parameters.items():
            if value is None:
                continue
            name = f"{path}.{attribute}".lstrip(".")
            _check_parameter(name, value)
            # A batch norm's weights must match its running statistics, which stay as they are.
            casts = value.is_floating_point() and not hasattr(module, "running_mean")
            dtype = compute_dtype if compute_dtype and casts else value.dtype
            param = found.setdefault(id(value), Param(name, value, tuple(value.shape), dtype))
            param.owners.append((module, attribute))
    if not found:
        raise InputError(
            f"This {type(model).__name__} has no parameters, so there is nothing to shard."
        )
    return list(found.values())


def check_device(params: list[Param], device: torch.device) -> None:
    for param in params:
        if param.shard.device.type == device.type and param.shard.device != device:
            raise InputError(
                f"'{param.name}' is on {param.shard.device}, but the current device is {device}.\n"
                "  Call get_accelerator().set_device(local_rank) before building the model."
            )


def _check_module(path: str, module: nn.Module) -> None:
    where = f"'{path}'" if path else "The model"
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
        raise UnsupportedError(
            f"{where} has max_norm, which rewrites its weight during forward. Sharding would lose "
            "those writes.\n  Set max_norm=None."
        )
    wrappers = (nn.parallel.DistributedDataParallel, _torch.OptimizedModule)
    if isinstance(module, torch.jit.ScriptModule) or (not path and isinstance(module, wrappers)):
        raise UnsupportedError(
            f"{where} is a {type(module).__name__}.\n"
            "  Pass the plain module: shard() compiles it and averages its gradients."
        )


def _check_parameter(name: str, value: Tensor) -> None:
    if nn.parameter.is_lazy(value):
        raise InputError(
            f"'{name}' is lazy and has no shape yet. Run the model once before shard()."
        )
    if type(value) is not nn.Parameter or value.layout != torch.strided or value.is_complex():
        raise UnsupportedError(
            f"'{name}' is a {type(value).__name__} of {value.dtype} with layout {value.layout}.\n"
            "  Only plain, dense, real nn.Parameters can be sharded."
        )
