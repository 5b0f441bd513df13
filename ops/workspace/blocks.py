"""Memory that lasts from call to call, kept for as long as a stream or a graph can reach it.

Torch knows which tensors use a piece of memory, but not which graphs recorded its address, nor
which other streams have work queued on it. Every use of a block says so through `protect`.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from opbuild.ops.workspace import memory
from opbuild.ops.workspace.reference import ReferenceKernels


class Block:
    """A zeroed, aligned tensor. It holds its memory; a view holds the memory but not the block."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        watcher: ReferenceKernels,
    ) -> None:
        # An inference tensor could not be written once inference mode ends.
        with torch.inference_mode(False):
            self.tensor = memory.aligned_empty(shape, dtype, device).zero_()
        # Without this, torch.compile gives up its graphs for a function that writes the block.
        # It is all that mark_static_address does, without the second or more of importing dynamo.
        vars(self.tensor)["_dynamo_static_input_type"] = "unguarded"
        self._watcher = watcher
        self._streams = {memory.current_stream(self.tensor.device)}
        with _lock:
            _blocks[self.tensor.data_ptr()] = self

    def _serve_stream(self, stream: torch.Stream | None) -> None:
        if stream is not None and stream not in self._streams:
            self.tensor.record_stream(stream)
            self._streams.add(stream)

    def _serve_capture(self) -> None:
        capture = self._watcher.watch_capture(self.tensor)
        with _lock:
            _captured.setdefault(capture, set()).add(self)


_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
_blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
# The blocks that each capture used. Those under None stay for the life of the process.
_captured: dict[int | None, set[Block]] = {}


def protect(tensor: Tensor) -> None:
    """Keep a block's memory until the work that this thread is about to issue can no longer run."""
    device = tensor.device
    block = _blocks.get(tensor.data_ptr())
    if not memory.is_capturing(device):
        if block is not None:
            block._serve_stream(memory.current_stream(device))
    elif block is not None:
        block._serve_capture()
    else:
        # A compiler may write to a copy and copy that back, so any block like it may be meant.
        for other in _on(device):
            if other.tensor.shape == tensor.shape:
                other._serve_capture()


def collect() -> None:
    """Let go of the blocks that only destroyed graphs used."""
    with _lock:
        for watcher in {block._watcher for held in _captured.values() for block in held}:
            while (capture := watcher.pop_finished_capture()) is not None:
                _captured.pop(capture, None)


def nbytes(device: torch.device | None) -> int:
    """The memory in blocks that a cache or a graph holds."""
    return sum(block.tensor.nbytes for block in _on(device))


def _on(device: torch.device | None) -> list[Block]:
    with _lock:
        return [block for block in _blocks.values() if memory.covers(device, block.tensor.device)]
