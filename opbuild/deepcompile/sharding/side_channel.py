"""Opens the gloo connection over which ranks compare notes.

Left to itself, gloo listens at the address of the host's name. Debian and many containers resolve
that to loopback, where no other host can reach it, while NCCL works regardless.
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from opbuild import _torch

_gloo = dist.ProcessGroupGloo
_LAST_RESORTS = ("docker", "virbr", "lo")


def connect(group: dist.ProcessGroup, timeout: timedelta) -> Any:
    """A new gloo back end over the group's ranks."""
    rank, world, shared = group.rank(), group.size(), _torch.store_of_group(group)
    number = shared.add(f"opbuild/models/{rank}", 1)
    store = dist.PrefixStore(f"opbuild/control/{number}", shared)  # type: ignore[attr-defined]
    devices = _devices_of(group) or _find_devices(store, rank, world, timeout)
    if not devices:
        return _gloo(store, rank, world, timeout)
    options = _torch.GlooOptions()
    options._devices, options._timeout = devices, timeout
    return _gloo(store, rank, world, options)


def _devices_of(group: dist.ProcessGroup) -> list[Any]:
    if "cpu:gloo" not in dist.get_backend_config(group):
        return []
    backend = _torch.backend_of_group(group, torch.device("cpu"))
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return list(backend.options._devices)


def _find_devices(store: Any, rank: int, world: int, timeout: timedelta) -> list[Any]:
    """Where to listen beside a back end that is not gloo. None leaves the choice to gloo."""
    route = _route_to(store)
    store.set(f"route/{rank}", json.dumps(route))
    keys = [f"route/{other}" for other in range(world)]
    store.wait(keys, timeout)
    routes = [json.loads(value) for value in store.multi_get(keys)]
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return []
    if not route:
        return _first_interface()
    ours = route[0]
    if _is_loopback(ours):
        # The store is on this host. Other hosts, if there are any, know an address of it.
        ours = next((far for near, far in filter(None, routes) if not _is_loopback(near)), ours)
    try:
        return [_gloo.create_device(hostname=ours)]
    except RuntimeError:  # they reach it through a proxy or a NAT
        return _first_interface()


def _route_to(store: Any) -> tuple[str, str] | None:
    """This host's address on the way to the store, and the store's."""
    while isinstance(store, dist.PrefixStore):  # type: ignore[attr-defined]
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):  # type: ignore[attr-defined]
        return None
    for family, kind, _, _, address in socket.getaddrinfo(
        store.host, store.port, type=socket.SOCK_DGRAM
    ):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)  # looks the route up, and sends nothing
            return probe.getsockname()[0], probe.getpeername()[0]
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _first_interface() -> list[Any]:
    names = [name for _, name in socket.if_nameindex()]
    for name in in_nccl_order(names, os.environ.get("NCCL_SOCKET_IFNAME", "")):
        with contextlib.suppress(RuntimeError):  # it has no address
            return [_gloo.create_device(interface=name)]
    return []


def in_nccl_order(names: Sequence[str], wanted: str) -> list[str]:
    """The interfaces that NCCL_SOCKET_IFNAME allows, as NCCL prefers them."""
    if not wanted:
        return sorted(
            names,
            key=lambda name: (
                name.startswith(_LAST_RESORTS),
                not name.startswith("ib"),
                name == "lo",
            ),
        )
    excludes, exact = wanted.startswith("^"), wanted.removeprefix("^").startswith("=")
    listed = tuple(wanted.lstrip("^=").split(","))
    return [
        name for name in names if (name in listed if exact else name.startswith(listed)) != excludes
    ]
