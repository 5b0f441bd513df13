"""Puts whole parameters in the shards' places for a while, so that stock code can use them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.params import Param
from opbuild.deepcompile.sharding.registry import LENT, find_engine, is_shard, locate, param_of


def engine_in(module: nn.Module) -> Engine | None:
    """The engine of the shards that a module holds. It need not be the root of its model."""
    tensors = module.parameters() if isinstance(module, nn.Module) else iter(())
    return next(filter(None, map(find_engine, tensors)), None)


def params_in(*modules: nn.Module) -> list[Param]:
    shards = (tensor for module in modules for tensor in module.parameters() if is_shard(tensor))
    return list(dict.fromkeys(map(param_of, shards)))


def gather_whole(param: Param) -> Tensor:
    return locate(param.shard)[0].whole(param)


def overwrite(param: Param, whole: Tensor) -> None:
    with torch.no_grad():
        param.shard.copy_(param.cut(whole))


def blank(param: Param, device: str) -> Tensor:
    return torch.empty(param.shape, dtype=param.shard.dtype, device=device)


@contextlib.contextmanager
def lent(wholes: Mapping[Param, Tensor]) -> Iterator[dict[Param, nn.Parameter]]:
    stand_ins = {p: nn.Parameter(whole, p.parameter.requires_grad) for p, whole in wholes.items()}
    try:
        for param, stand_in in stand_ins.items():
            vars(stand_in)[LENT] = True
            _place(param, stand_in)
        yield stand_ins
    finally:
        for param in wholes:
            _place(param, param.parameter)


def _place(param: Param, tensor: Any) -> None:
    for module, attribute in param.owners:
        module._parameters[attribute] = tensor


@contextlib.contextmanager
def editable(what: str, *modules: nn.Module) -> Iterator[None]:
    """The modules' parameters are whole, and what is written to them reaches the shards.

    Every rank must enter, and make the same changes.
    """
    params = params_in(*modules)
    engines = list(filter(None, dict.fromkeys(map(engine_in, modules))))
    for engine in engines:
        engine.agree(what, [param.name for param in params])
    with lent({param: gather_whole(param) for param in params}):
        try:
            yield
        finally:  # a library keeps its own record of the steps that it finished before an error
            for param in params:
                module, attribute = param.owners[0]
                overwrite(param, cast(Tensor, module._parameters[attribute]))
            for engine in engines:
                engine.handle.drop_weights(engine.id)
