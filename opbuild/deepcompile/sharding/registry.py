"""Which engine looks after a shard or a model."""

from __future__ import annotations

import weakref

from torch import Tensor, nn

from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.params import Param
from opbuild.errors import InputError

ENGINE = "_deepcompile_engine"
"""The attribute by which the root and each owner of a shard keep their engine alive."""

SUPERSEDED = "_deepcompile_superseded"
"""The attribute that marks a parameter whose place a shard or a DTensor has taken."""

LENT = "_deepcompile_lent"
"""The attribute that marks a whole parameter which stands in a shard's place for a while."""

_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()


def register(engine: Engine) -> None:
    # The engine holds its shards, so none of these ids is reused while its entry exists.
    _engines.update(dict.fromkeys(engine.index_of, engine))


def all_engines() -> set[Engine]:
    return set(_engines.values())


def is_shard(tensor: Tensor) -> bool:
    return id(tensor) in _engines


def find_engine(tensor: Tensor) -> Engine | None:
    return _engines.get(id(tensor))


def param_of(shard: Tensor) -> Param:
    engine, index = locate(shard)
    return engine.params[index]


def locate(shard: Tensor) -> tuple[Engine, int]:
    """The engine and the index of a shard, or of an alias of one that autograd has made."""
    if (engine := find_engine(shard)) is not None:
        return engine, engine.index_of[id(shard)]
    for engine in all_engines():
        for index, param in enumerate(engine.params):
            if param.shard.is_set_to(shard):
                return engine, index
    raise InputError(
        f"A parameter of shape {tuple(shard.shape)} in a sharded model is not one of its shards.\n"
        "  Parameters cannot be replaced after shard(). Copy values in with load_state_dict()."
    )


def engine_of(model: nn.Module) -> Engine:
    engine: Engine | None = vars(model).get(ENGINE) if isinstance(model, nn.Module) else None
    if engine is None or engine.model() is not model:
        raise InputError(
            f"This {type(model).__name__} is not a sharded model.\n"
            "  Pass the model that fully_shard() or shard() returned."
        )
    return engine
