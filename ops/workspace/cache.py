"""A KV cache: one `[2, batch, heads, max_tokens, head_size]` block for each layer."""

from __future__ import annotations

import copy
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opbuild.errors import InputError
from opbuild.ops.checks import check_dense, require_positive, shown
from opbuild.ops.workspace import blocks, memory
from opbuild.ops.workspace.blocks import Block
from opbuild.ops.workspace.checks import check_fits, check_outside_capture

if TYPE_CHECKING:
    from opbuild.ops.workspace.front import Workspace

# Writes tokens that end at a row: the block, that row, and a tensor that overrides it if given.
Writer = Callable[[Tensor, int, "Tensor | None"], None]

_lock = threading.Lock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
_caches: weakref.WeakSet[KVCache] = weakref.WeakSet()


def caches_on(device: torch.device | None) -> list[KVCache]:
    """The process's caches on one device, or on all."""
    with _lock:
        return [cache for cache in _caches if memory.covers(device, cache.device)]


class KVCache:
    """The keys and values of one batch of sequences. `Workspace.kv_cache` makes one.

    Like a tensor, it serves any stream, and the caller orders the streams and threads.
    """

    def __init__(
        self,
        workspace: Workspace,
        layers: int,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._workspace = workspace
        self.layers = layers
        self.batch, self.heads, self.max_tokens, self.head_size = shape
        self.dtype = dtype
        self.device = torch.empty(0, device=device).device
        # None: a tensor or a graph last set the length, and only the device knows it.
        self._lengths: list[int | None] = [0] * layers
        # Kept apart from the lengths, or code compiled on it would be compiled for each length.
        self._empty = [True] * layers
        self._blocks: list[Block] = []
        self._released: list[weakref.ref[Block]] = []
        self.retake()
        with _lock:
            _caches.add(self)

    def __getstate__(self) -> dict[str, Any]:
        check_outside_capture("copy a KV cache", self.device)
        tensors = [block.tensor for block in self._blocks]
        for tensor in tensors:
            blocks.protect(tensor)
        return {**vars(self), "_blocks": tensors, "_released": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        lists = {name: list(state[name]) for name in ("_lengths", "_empty")}
        vars(self).update(state, _blocks=[], **lists)
        for tensor in state["_blocks"]:
            self.device = tensor.device  # torch.load's map_location may have moved it.
            self._blocks.append(self._new_block(self.batch, self.max_tokens))
            self._blocks[-1].tensor.copy_(tensor)
        with _lock:
            _caches.add(self)

    def __deepcopy__(self, memo: dict[int, object]) -> KVCache:
        # Any copy has blocks of its own, so copying the state first would only double the memory.
        return copy.copy(self)

    @property
    def is_allocated(self) -> bool:
        """False between `release` and `retake`."""
        return len(self._blocks) > 0

    def length(self, layer: int) -> int | None:
        """The tokens that a layer holds; None if a tensor or a graph last set that."""
        self._check_layer(layer)
        return self._lengths[layer]

    def is_empty(self, layer: int) -> bool:
        """Whether a layer is known to hold no tokens."""
        self._check_layer(layer)
        return self._empty[layer]

    def append(
        self, layer: int, key: Tensor, value: Tensor, end: int | Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Store `[batch, heads, tokens, head_size]` keys and values, and view all that are held.

        `end` is the layer's length after the call; by default the tokens go after those it holds.
        If it is an integer tensor on the device, the kernel reads it, so one captured graph
        serves every step; the views then span `max_tokens`, and the caller masks the rest.
        """
        check_dense("key", key)
        check_dense("value", value)
        if (key.shape, key.dtype, key.device) != (value.shape, value.dtype, value.device):
            raise InputError(
                f"KV cache: key is {shown(key)}, and value is {shown(value)}. Make them alike."
            )

        if key.requires_grad or value.requires_grad:
            key, value = key.detach(), value.detach()

        def write(block: Tensor, row: int, counter: Tensor | None) -> None:
            self._workspace._append(block, key, value, row, counter)

        return self._write(layer, key.shape, key, end, write)

    def reset(self, layer: int | None = None, *, keep: int = 0) -> None:
        """Empty one layer, or all, but for the first `keep` tokens.

        The other rows are zeroed, since even a masked-out NaN would spoil a later sequence.
        """
        layers = range(self.layers) if layer is None else (layer,)
        for index in layers:
            held = self.length(index)
            if not 0 <= keep <= (self.max_tokens if held is None else held):
                raise InputError(f"KV cache layer {index} does not hold {keep} tokens to keep.")
        for index in layers:
            if self.is_allocated:
                tensor = self._blocks[index].tensor
                if not torch.compiler.is_compiling():
                    blocks.protect(tensor)
                tensor[:, :, :, keep:].zero_()
            self._set_length(index, keep)

    def grow(self, *, max_tokens: int | None = None, batch: int | None = None) -> None:
        """Make room for at least this many tokens and sequences, and keep the contents.

        Earlier views and graphs keep the old memory: valid, but no longer this cache's.
        """
        check_outside_capture("grow a KV cache", self.device)
        tokens = self.max_tokens if max_tokens is None else max_tokens
        rows = self.batch if batch is None else batch
        require_positive(max_tokens=tokens, batch=rows)
        tokens, rows = max(tokens, self.max_tokens), max(rows, self.batch)
        if (tokens, rows) == (self.max_tokens, self.batch):
            return
        blocks.collect()
        # Nothing changes until every layer has its memory, so running out loses nothing.
        grown = [self._new_block(rows, tokens) for _ in self._blocks]
        for new, old in zip(grown, self._blocks, strict=True):
            blocks.protect(old.tensor)
            new.tensor[:, : self.batch, :, : self.max_tokens].copy_(old.tensor)
        self._blocks, self._released = grown, []
        self.max_tokens, self.batch = tokens, rows

    def release(self) -> None:
        """Forget the contents, and free whatever memory no view or graph still uses."""
        if self.is_allocated:
            self._released = [weakref.ref(block) for block in self._blocks]
        self._blocks, self._lengths, self._empty = [], [0] * self.layers, [True] * self.layers
        blocks.collect()

    def retake(self) -> None:
        """Get an empty cache of the same size after `release`.

        Memory that a graph kept is used again, so that graph stays in step with the cache.
        """
        if self.is_allocated:
            return
        check_outside_capture("allocate a KV cache", self.device)
        blocks.collect()
        kept = [block() for block in self._released] or [None] * self.layers
        self._blocks = [block or self._new_block(self.batch, self.max_tokens) for block in kept]
        for layer, block in enumerate(kept):
            if block is not None:
                self.reset(layer)

    def _write(
        self,
        layer: int,
        shape: Sequence[int],
        like: Tensor,
        end: int | Tensor | None,
        write: Writer,
    ) -> tuple[Tensor, Tensor]:
        """Check that keys of this shape and kind fit, have `write` store them, and count them."""
        self._check_layer(layer)
        self._check_keys(shape, like)
        if not self.is_allocated:
            raise InputError(
                "This KV cache was released. Call retake(), then run the prompt again."
            )
        block, batch, tokens = self._blocks[layer].tensor, shape[0], shape[2]
        if isinstance(end, Tensor):
            write(block, 0, self._counter(end))
            self._set_length(layer, None)
            return _views(block, batch, self.max_tokens)
        end = self._host_end(layer, tokens, end)
        write(block, end, None)
        self._set_length(layer, end)
        return _views(block, batch, end)

    def _set_length(self, layer: int, length: int | None) -> None:
        # Replays will move the length without telling the host.
        if self._is_capturing():
            length = None
        self._lengths[layer] = length
        self._empty[layer] = bool(length is not None and length == 0)

    def _is_capturing(self) -> bool:
        return not torch.compiler.is_compiling() and memory.is_capturing(self.device)

    def _host_end(self, layer: int, tokens: int, end: int | None) -> int:
        held = self._lengths[layer]
        if end is None:
            if self._is_capturing():
                raise InputError(
                    "A graph would replay this KV cache write at one position for ever. Pass the "
                    "length (end, or token_idx) as a tensor on the device, and raise it between "
                    "replays."
                )
            if held is None:
                raise InputError(
                    f"The length of KV cache layer {layer} was last set by a tensor or a graph, so "
                    "only the device knows it. Pass it (end, or token_idx), or reset the cache."
                )
            end = held + tokens
        elif not isinstance(end, (int, torch.SymInt)):
            raise InputError(f"KV cache: end must be an integer or a tensor, not {end!r}.")
        check_fits(end, tokens, self.max_tokens)
        # Not looking at `held` for a prompt keeps it from being compiled for each old length.
        if end > tokens and held is not None and end - tokens > held:
            raise InputError(
                f"KV cache layer {layer} holds {held} tokens, so {tokens} more cannot end at "
                f"{end}. Pass a length (end, or token_idx) of at most {held + tokens}."
            )
        return end

    def _counter(self, end: Tensor) -> Tensor:
        check_dense("end", end)
        integer = end.dtype in (torch.int32, torch.int64)
        if end.numel() != 1 or not integer or end.device != self.device:
            raise InputError(
                f"KV cache: a length in a tensor must be one int32 or int64 on {self.device}; this "
                f"is {shown(end)}."
            )
        return end.long()

    def _check_layer(self, layer: int) -> None:
        if not isinstance(layer, (int, torch.SymInt)) or not 0 <= layer < self.layers:
            raise InputError(
                f"This KV cache has layers 0 to {self.layers - 1}, and layer {layer!r} was asked "
                "for. Make it with more layers."
            )

    def _check_keys(self, shape: Sequence[int], key: Tensor) -> None:
        if (
            len(shape) != 4
            or shape[0] > self.batch
            or (shape[1], shape[3]) != (self.heads, self.head_size)
            or (key.dtype, key.device) != (self.dtype, self.device)
        ):
            raise InputError(
                f"This KV cache takes [up to {self.batch}, {self.heads}, tokens, {self.head_size}] "
                f"{self.dtype} on {self.device}, and the keys are {list(shape)} {key.dtype} on "
                f"{key.device}. Convert them, or make a cache that matches."
            )

    def _new_block(self, batch: int, tokens: int) -> Block:
        shape = (2, batch, self.heads, tokens, self.head_size)
        return Block(shape, self.dtype, self.device, self._workspace.kernels)


def _views(block: Tensor, batch: int, tokens: int) -> tuple[Tensor, Tensor]:
    """The keys and values of the first sequences and tokens."""
    if torch.compiler.is_compiling():
        return block[0, :batch, :, :tokens], block[1, :batch, :, :tokens]
    # Slicing would cost a third of a decoding step's append.
    (_, _, heads, _, size), (plane, *strides) = block.shape, block.stride()
    shape, start = (batch, heads, tokens, size), int(block.storage_offset())
    return block.as_strided(shape, strides, start), block.as_strided(shape, strides, start + plane)
