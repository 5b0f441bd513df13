"""Which ranks share a parameter, and which hold copies of the same shard."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from opbuild.errors import InputError


@dataclass(frozen=True)
class Split:
    """This rank is number `rank` of `world` in `group`, and `replica` of `replicas` across."""

    group: dist.ProcessGroup | None = None
    rank: int = 0
    world: int = 1
    replica_group: dist.ProcessGroup | None = None
    replica: int = 0
    replicas: int = 1
    mesh: DeviceMesh | None = None  # only where parameters are DTensors


def split_of(mesh: DeviceMesh) -> Split:
    """The last dimension shards, and one before it replicates."""
    group = mesh.get_group(mesh.ndim - 1)
    if mesh.ndim == 1:
        return Split(group, group.rank(), group.size(), mesh=mesh)
    across = mesh.get_group(0)
    return Split(group, group.rank(), group.size(), across, across.rank(), across.size(), mesh)


def check_mesh(mesh: object, device_type: str) -> None:
    if not isinstance(mesh, DeviceMesh) or mesh.ndim > 2:
        problem = "is not a DeviceMesh of one or two dimensions"
    elif mesh.device_type != device_type:
        problem = f"is not on {device_type}, the accelerator in use"
    elif mesh.get_coordinate() is None:
        problem = f"does not hold rank {dist.get_rank()}"
    elif any((mesh.mesh.diff(dim=dim) < 0).any() for dim in range(mesh.ndim)):
        problem = "does not list its ranks in ascending order"
    else:
        return
    raise InputError(
        f"mesh={mesh!r} {problem}.\n"
        f'  Pass init_device_mesh("{device_type}", (hosts, ranks_per_host)), or None for all ranks.'
    )


def default_mesh(device_type: str, backend: str, timeout: timedelta) -> DeviceMesh:
    if not dist.is_initialized():  # a DTensor needs a process group, if only of this process
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device_type)


def group_of_all(mesh: DeviceMesh) -> dist.ProcessGroup:
    ranks = sorted(mesh.mesh.flatten().tolist())
    if mesh.ndim == 1:
        return mesh.get_group()
    if len(ranks) == dist.get_world_size() and dist.group.WORLD is not None:
        return dist.group.WORLD
    group: dist.ProcessGroup = dist.new_group(ranks, use_local_synchronization=True)
    return group
