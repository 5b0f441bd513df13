"""A model's parameters, one for each identity, and their flat shards."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from opbuild import _torch
from opbuild.errors import InputError, UnsupportedError


@dataclass(eq=False)
class Param:
    name: str
    shard: nn.Parameter  # the whole parameter, until the model is sharded
    shape: tuple[int, ...]
    dtype: torch.dtype  # of the gathered weight
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def cut(self, whole: Tensor, rank: int, world: int) -> Tensor:
        """A rank's part of a tensor of this shape, padded with zeros to the size of every part."""
        size = max(1, -(-self.numel // world))
        part = whole.detach().reshape(-1)[rank * size : (rank + 1) * size]
        shard = part.new_zeros(size)
        shard[: part.numel()] = part
        return shard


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
