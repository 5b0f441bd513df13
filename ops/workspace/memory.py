"""Aligned memory from torch's allocator, and what the workspace asks about streams."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from opbuild.errors import InputError

ALIGNMENT = 256


def current_stream(device: torch.device) -> torch.Stream | None:
    """The stream that orders this thread's work on a device, if the device has streams."""
    return torch.accelerator.current_stream(device.index) if _has_streams(device.type) else None


def is_capturing(device: torch.device) -> bool:
    """Whether this thread's work on a device is being recorded into a graph."""
    return _capture_probe(device.type)()


def covers(wanted: torch.device | None, device: torch.device) -> bool:
    """Whether a device is among those meant: None means all, and "cuda" every GPU."""
    if wanted is None:
        return True
    return wanted.type == device.type and (wanted.index in (None, device.index or 0))


def aligned_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, starting at a multiple of ALIGNMENT."""
    nbytes = math.prod(shape) * dtype.itemsize + ALIGNMENT
    if max(nbytes, *shape, 0) >= 2**63:
        raise InputError(f"{list(shape)} {dtype} is more than any memory holds. Check the sizes.")
    if device.type != "cpu":
        tensor = torch.empty(shape, dtype=dtype, device=device)
        if tensor.data_ptr() % ALIGNMENT == 0:
            return tensor
        del tensor
    storage = torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()
    offset = -storage.data_ptr() % ALIGNMENT // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape)  # type: ignore[call-overload,no-any-return]


def tensor_at(
    storage: torch.UntypedStorage, offset: int, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """A tensor that starts `offset` bytes into a storage, and keeps it alive.

    It has a storage of its own, so that resizing, saving or sharing it cannot reach its neighbours.
    """
    own = storage[offset : offset + math.prod(shape) * dtype.itemsize]
    return torch.empty(0, dtype=dtype, device=own.device).set_(own, 0, shape)  # type: ignore[call-overload,no-any-return]


@cache
def _has_streams(device_type: str) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device_type


@cache
def _capture_probe(device_type: str) -> Callable[[], bool]:
    module = getattr(torch, device_type, None)
    return getattr(module, "is_current_stream_capturing", lambda: False)
