"""Which heads this process holds when `mp_size` ranks share a layer."""

from __future__ import annotations

import torch.distributed as dist

from opbuild.errors import InputError


def rank_in(group: dist.ProcessGroup | None, mp_size: int) -> int:
    """This process's place among the `mp_size` ranks of a group; None means all ranks."""
    if mp_size == 1:
        return 0
    if not dist.is_available() or not dist.is_initialized():
        raise InputError(
            f"mp_size is {mp_size}, and torch.distributed is not initialised. Call "
            "torch.distributed.init_process_group first, or set mp_size=1."
        )
    size = dist.get_world_size(group)
    if size != mp_size:
        raise InputError(
            f"mp_size is {mp_size}, and this process's group has {max(size, 0)} ranks. Pass "
            f"group=torch.distributed.new_group(...) with the {mp_size} that share this layer."
        )
    return dist.get_rank(group)
