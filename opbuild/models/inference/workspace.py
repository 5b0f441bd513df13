"""The KV cache that a model's `SoftmaxContextOp`s share, with DeepSpeed's controls."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch

from opbuild.errors import InputError, UnsupportedError
from opbuild.models.inference.config import (
    InferenceConfig,
    activation_dtype,
    divided,
    require_positive,
)
from opbuild.models.inference.loaded import op_for
from opbuild.models.inference.projections import ConfiguredOp
from opbuild.plugin.selection import get_accelerator

if TYPE_CHECKING:
    from opbuild.ops.workspace import KVCache

_log = logging.getLogger("opbuild.inference")

# A cache takes no more of the free memory than this, so that activations have room.
_MEMORY_SHARE = 0.9


class Need(NamedTuple):
    """The cache that a call asks for."""

    layers: int
    batch: int
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


@dataclass
class Sequences:
    """One device's cache."""

    cache: KVCache
    # The max_out_tokens that it was made for. It holds fewer if memory was short.
    limit: int
    # How many sequences each layer is decoding; 0 before its first tokens.
    batches: list[int]
    # Calls in a row that kept the length on the host. A replay could not stand in for those, and
    # a graph runner leaves alone a call that changes an attribute.
    host_calls: int = 0

    def serves(self, need: Need, limit: int) -> bool:
        cache = self.cache
        return (
            (cache.heads, cache.head_size, cache.dtype) == (need.heads, need.head_size, need.dtype)
            and cache.layers >= need.layers
            and cache.batch >= need.batch
            and self.limit == limit
        )


@dataclass
class _State:
    devices: dict[torch.device, Sequences] = field(default_factory=dict)
    # The least and most tokens that allocate_workspace named. They override any config's.
    tokens: tuple[int, int] | None = None
    # True after allocate_workspace, even if it was told to make no cache.
    allocated: bool = False

    def __reduce__(self) -> str | tuple[type[_State], tuple[()]]:
        # A copied or unpickled model shares the process's cache, or gets an empty private one.
        return "_shared" if self is _shared else (_State, ())


_shared = _State()


class WorkspaceOp(ConfiguredOp):
    """Controls the process's KV cache or, with `private=True`, one of its own."""

    def __init__(self, config: InferenceConfig | None = None, *, private: bool = False) -> None:
        super().__init__(config)
        # An attribute even when shared, so that a graph runner sees the cache being replaced.
        self._state = _State() if private else _shared

    def allocate_workspace(
        self,
        hidden_dim: int,
        num_heads: int,
        prompt_length: int,
        batch_size: int,
        num_layers: int,
        mp_size: int = 1,
        external_cache: bool = False,
        rank: int = 0,
        max_out_tokens: int | None = None,
        min_out_tokens: int | None = None,
    ) -> None:
        """Make a cache on the current device. One that already fits is kept, with its tokens.

        It holds `max_out_tokens`, prompt included, or as many as fit in memory down to
        `min_out_tokens`; both default to the config's. With `external_cache` none is made until a
        `SoftmaxContextOp` needs it. `rank` only names this process in the log.
        """
        config = self.config
        most = config.max_out_tokens if max_out_tokens is None else max_out_tokens
        least = config.min_out_tokens if min_out_tokens is None else min_out_tokens
        require_positive(
            hidden_dim=hidden_dim,
            num_heads=num_heads,
            batch_size=batch_size,
            num_layers=num_layers,
            mp_size=mp_size,
            max_out_tokens=most,
        )
        kv_heads = config.num_kv if config.num_kv > 0 else num_heads
        need = Need(
            num_layers,
            batch_size,
            divided(kv_heads, "The number of KV heads", mp_size, "mp_size"),
            divided(hidden_dim, "hidden_dim", num_heads, "num_heads"),
            activation_dtype(config),
            torch.empty(0, device=get_accelerator().current_device_name()).device,
        )
        if not external_cache:
            self._provide(need, max(least, prompt_length), most)
            _log.debug("Rank %s has a KV cache for %s.", rank, need)
        self._state.tokens, self._state.allocated = (least, most), True

    def release_workspace(self) -> None:
        """Free the cache. Views and graphs that use it stay valid, and keep their part alive."""
        for sequences in self._state.devices.values():
            sequences.cache.release()
        self._state.allocated = False

    def retake_workspace(self) -> bool:
        """Allocate the released cache again, empty. False means that memory ran out."""
        state = self._state
        try:
            for sequences in state.devices.values():
                sequences.cache.retake()
        except torch.OutOfMemoryError:
            return False
        state.allocated = state.tokens is not None
        return True

    def reset_cache(self) -> None:
        """Forget every token, so that the next call starts new sequences."""
        for sequences in self._state.devices.values():
            sequences.cache.reset()
            sequences.batches = [0] * sequences.cache.layers

    def is_allocated(self) -> bool:
        """Whether the workspace has been allocated, and not released since."""
        held = [sequences.cache.is_allocated for sequences in self._state.devices.values()]
        return any(held) or (self._state.allocated and not held)

    def _sequences(
        self, need: Need, layer: int, tokens: int, is_prompt: bool, config: InferenceConfig
    ) -> Sequences:
        """The cache for a call: one that fits new sequences, or the one that holds old ones."""
        found = self._state.devices.get(need.device)
        if is_prompt or found is None or not any(found.batches):
            del found
            least, most = self._state.tokens or (config.min_out_tokens, config.max_out_tokens)
            return self._provide(need, max(least, tokens), most)
        if found.cache.is_empty(layer) and found.batches[layer]:
            raise InputError(
                "The workspace was released, and these sequences' tokens went with it. Run the "
                "prompt again, or call reset_cache() to start from nothing."
            )
        if 0 < found.batches[layer] < need.batch:
            raise InputError(
                f"The cache holds {found.batches[layer]} sequences, and this step has "
                f"{need.batch}. Run a prompt with the larger batch first."
            )
        return found

    def _provide(self, need: Need, least: int, most: int) -> Sequences:
        if least > most:
            raise InputError(
                f"The prompt, or min_out_tokens, needs {least} tokens, and max_out_tokens is "
                f"{most}. Raise max_out_tokens."
            )
        devices = self._state.devices
        if need.device in devices and devices[need.device].serves(need, most):
            devices[need.device].cache.retake()
            return devices[need.device]
        if torch.compiler.is_compiling() or get_accelerator(need.device).is_capturing():
            raise InputError(
                "The KV cache for this call cannot be allocated while a graph is being captured or "
                "compiled. Call allocate_workspace, or run the prompt eagerly, first."
            )
        tokens = _tokens_that_fit(need, least, most, devices.get(need.device))
        # The old cache goes first, or the two would have to fit together.
        if need.device in devices:
            devices.pop(need.device).cache.release()
        cache = op_for("workspace", need.device).kv_cache(max_tokens=tokens, **need._asdict())
        devices[need.device] = Sequences(cache, most, [0] * need.layers)
        return devices[need.device]


def _tokens_that_fit(need: Need, least: int, most: int, old: Sequences | None) -> int:
    accelerator, index = get_accelerator(need.device), need.device.index
    try:
        free = accelerator.available_memory(index)
        free += max(0, accelerator.memory_reserved(index) - accelerator.memory_allocated(index))
    except UnsupportedError:
        return most
    if old is not None and old.cache.is_allocated:
        free += _token_bytes(old.cache) * old.cache.max_tokens
    tokens = min(most, int(free * _MEMORY_SHARE) // _token_bytes(need))
    if tokens < max(least, 1):
        raise InputError(
            f"A KV cache takes {_token_bytes(need):,} bytes a token, so the {free:,} free on "
            f"{need.device} hold {tokens}; the prompt, or min_out_tokens, needs {least}. Free some "
            "memory, or use a smaller batch."
        )
    if tokens < most:
        _log.warning(
            "Memory on %s allows a KV cache of %d tokens, not max_out_tokens=%d.",
            need.device, tokens, most,
        )  # fmt: skip
    return tokens


def _token_bytes(cache: Need | KVCache) -> int:
    return 2 * cache.layers * cache.batch * cache.heads * cache.head_size * cache.dtype.itemsize
