"""One bump arena for each device and stream.

A tensor's storage is a slice of its arena's, whose reference count so says whether any is alive.
The arena rewinds, and grows, only when none is: it never writes over or moves a live tensor.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.errors import InputError
from opbuild.ops.workspace import memory
from opbuild.ops.workspace.memory import ALIGNMENT

# A caller that always holds its last tensor while taking the next would fill an arena of any
# size, so an arena stops at this many times its largest request.
_MAX_GROWTH = 4
# Side streams come and go. The least recently used arenas of a device beyond these are freed.
_MAX_ARENAS = 4


class _Arena:
    def __init__(self, device: torch.device, stream: torch.Stream | None) -> None:
        self.device = device
        self.stream = stream
        self.storage: torch.UntypedStorage | None = None
        self.capacity = 0
        self.wanted = 0
        self.last_used = 0
        self._start = 0
        self._used = 0
        self._largest = 0
        self._idle_owners = 0

    def take(self, shape: Sequence[int], dtype: torch.dtype, nbytes: int) -> Tensor:
        self.last_used = time.monotonic_ns()
        idle = self.storage is None or _torch.storage_owners(self.storage) == self._idle_owners
        offset, largest = 0 if idle else self._used, max(self._largest, nbytes)
        wanted = max(self.wanted, min(offset + nbytes, _MAX_GROWTH * largest))
        if idle and wanted > self.capacity:
            try:
                self.allocate(wanted)
            except (RuntimeError, InputError):
                # Out of memory. The request may still fit alone; if not, later ones must not pay.
                wanted = largest = self.wanted = self._largest = 0
        if self.storage is None or offset + nbytes > self.capacity:
            tensor = memory.aligned_empty(shape, dtype, self.device)
        else:
            tensor = memory.tensor_at(self.storage, self._start + offset, shape, dtype)
        # Only now, so that a request that failed leaves no trace.
        self._used, self._largest, self.wanted = offset + nbytes, largest, wanted
        return tensor

    def drop(self) -> None:
        self.storage, self.capacity = None, 0

    def allocate(self, size: int) -> None:
        self.drop()
        _make_room(self.device)
        self.storage, self._start = _persistent(size, self.device, self.stream)
        self.capacity, self._idle_owners = size, _torch.storage_owners(self.storage) or 0


_lock = threading.Lock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
_arenas: dict[torch.Stream | torch.device, _Arena] = {}


def take(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor from the arena of the current stream."""
    nbytes = -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
    if nbytes == 0 or memory.is_capturing(device):
        # What a capture allocates belongs to the graph's pool, and goes when the graph does.
        return memory.aligned_empty(shape, dtype, device)
    stream = memory.current_stream(device)
    key = torch.device(device.type) if stream is None else stream
    with _lock:
        arena = _arenas.get(key)
        if arena is None:
            arena = _arenas[key] = _Arena(
                key if isinstance(key, torch.device) else key.device, stream
            )
        return arena.take(shape, dtype, nbytes)


def release(device: torch.device | None) -> None:
    """Let go of the arenas' memory, and remember their sizes."""
    with _lock:
        for arena in _on(device):
            arena.drop()


def retake(device: torch.device | None) -> None:
    """Give released arenas their memory again."""
    with _lock:
        for arena in _on(device):
            if arena.storage is None and arena.wanted:
                arena.allocate(arena.wanted)


def nbytes(device: torch.device | None) -> int:
    """The memory that the arenas hold."""
    with _lock:
        return sum(arena.capacity for arena in _on(device))


def _on(device: torch.device | None) -> list[_Arena]:
    return [arena for arena in _arenas.values() if memory.covers(device, arena.device)]


def _make_room(device: torch.device) -> None:
    held = sorted((a for a in _on(device) if a.capacity), key=lambda arena: -arena.last_used)
    for arena in held[_MAX_ARENAS - 1 :]:
        arena.drop()
        arena.wanted = 0


def _persistent(
    size: int, device: torch.device, stream: torch.Stream | None
) -> tuple[torch.UntypedStorage, int]:
    """A storage that outlives the call, and the offset of its first aligned byte."""

    def allocate() -> tuple[torch.UntypedStorage, int]:
        if stream is not None:
            torch.accelerator.set_stream(stream)
        tensor = memory.aligned_empty((size,), torch.uint8, device)
        return tensor.untyped_storage(), int(tensor.storage_offset())

    if stream is None:
        return allocate()
    # torch.compile's graph warm-up sends the calling thread's allocations to a pool in which
    # nothing but outputs may survive. Another thread's are not sent there.
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(allocate).result()
