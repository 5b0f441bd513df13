"""Refuses the user's own broadcasts and all-reduces of flat shards and their gradients.

In data-parallel training they keep ranks alike. Here each rank holds another part of a tensor, so
they would overwrite or mix the parts. A DTensor refuses them by itself.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.registry import all_engines
from opbuild.errors import UnsupportedError

_OPS = ("broadcast_", "allreduce_", "allreduce_coalesced_", "reduce_")
# Every call passes this key, and c10d has no kernel of its own there.
_KEY = torch.DispatchKey.BackendSelect


@functools.cache
def guard_collectives() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for name in _OPS:
        library.impl(name, functools.partial(_checked, name), _KEY.name, with_keyset=True)
    return library


def _checked(name: str, keys: Any, tensors: list[Tensor], group: Any, *rest: Any) -> Any:
    addresses = {t.data_ptr() for t in tensors if t.layout == torch.strided and t.numel()}
    for engine in all_engines():
        if (part := _part_among(engine, addresses)) and _mixes_parts(engine, group):
            raise UnsupportedError(
                f"This {name.strip('_')} would mix different parts of {part}, which is sharded.\n"
                "  Remove it: shard() gives all ranks the same weights, and averages gradients."
            )
    op = getattr(torch.ops.c10d, name).default
    return op.redispatch(keys.remove(_KEY), tensors, group, *rest)


def _part_among(engine: Engine, addresses: set[int]) -> str | None:
    for param in engine.params if engine.split.mesh is None else ():
        if param.shard.data_ptr() in addresses:
            return f"'{param.name}'"
        if param.shard.grad is not None and param.shard.grad.data_ptr() in addresses:
            return f"the gradient of '{param.name}'"
    return None


def _mixes_parts(engine: Engine, boxed_group: Any) -> bool:
    """Ranks that hold the same part, in groups that the user has made, may exchange it."""
    groups = (engine.split.group, dist.ProcessGroup.unbox(boxed_group))
    if engine.split.world == 1:
        return False
    ours, theirs = (set(dist.get_process_group_ranks(group)) for group in groups)
    return len(ours & theirs) > 1
