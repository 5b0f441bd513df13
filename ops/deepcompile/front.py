"""The handle of the native runtime, and what its ops look like to a compiler."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.errors import BuildError, InputError, OpBuildError

__all__ = ["Counters", "Handle", "load_handle"]

_dc = torch.ops.dc
_lock = threading.Lock()
_loaded: list[Handle] = []
# The thread that holds the lock, perhaps for a whole build, does not exist in a child.
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.Lock()))


class Counters(NamedTuple):
    """What a model has moved since it was created, and what it holds now. Sizes are whole."""

    gathers: int
    gathered_bytes: int
    reductions: int
    reduced_bytes: int
    offloaded_bytes: int
    reloaded_bytes: int
    live_weight_bytes: int
    live_staged_bytes: int
    live_grad_bytes: int


def _listed(shards: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [shards] if isinstance(shards, Tensor) else list(shards)


class Handle:
    """Steers the runtime. A parameter is named by its shard; `model=None` means every model."""

    collective_error: type[OpBuildError] = OpBuildError
    """What the ops raise when a collective fails."""

    def __init__(self, library: torch.library.Library) -> None:
        self._library = library  # the registrations last as long as this object

    def create_model(
        self,
        group_name: str = "",
        world: int = 1,
        rank: int = 0,
        bucket_bytes: int = 1 << 27,
        replica_group_name: str = "",
        replicas: int = 1,
    ) -> int:
        """Start a set of parameters that share a process group and reduce buckets."""
        return int(
            _dc.create_model(group_name, world, rank, bucket_bytes, replica_group_name, replicas)
        )

    def destroy_model(self, model: int) -> None:
        """Forget a model and free all that is held for it."""
        _dc.destroy_model(model)

    def register_param(
        self,
        model: int,
        shard: Tensor,
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
        by_rows: bool = False,
    ) -> None:
        """Declare `shard` this rank's flat, padded part of a weight that is gathered as `dtype`.

        With `by_rows`, parts end where a row does, and every rank holds a scalar.
        """
        _dc.register_param(model, shard, list(shape), dtype or shard.dtype, by_rows)

    def set_persistent(self, shards: Tensor | Sequence[Tensor], persistent: bool = True) -> None:
        """Keep these weights gathered after `release_param`, or stop and drop them."""
        _dc.set_persistent(_listed(shards), persistent)

    def set_deferred(self, shards: Tensor | Sequence[Tensor], deferred: bool = True) -> None:
        """Let these gradients wait, whole, for the accumulation boundary."""
        _dc.set_deferred(_listed(shards), deferred)

    def set_muted(self, shards: Tensor | Sequence[Tensor], muted: bool = True) -> None:
        """Discard these gradients until the backward pass ends."""
        _dc.set_muted(_listed(shards), muted)

    def set_prefetch(self, model: int, enabled: bool) -> None:
        """Say whether `prefetch_params_fused(early=True)` starts a gather."""
        _dc.set_prefetch(model, enabled)

    def prefetch_after(self, trigger: Tensor, shards: Sequence[Tensor]) -> None:
        """Once in this pass, prefetch these when the bucket that starts with `trigger` is due."""
        _dc.prefetch_after(trigger, list(shards))

    def set_offload(self, count: int, model: int | None = None, first: int = 0) -> None:
        """In this thread, move only the tensors whose index is below `count`; bill `model`.

        The next graph's indices start at `first`. Tensors of the graphs before it move now.
        """
        _dc.set_offload(model, count, first)

    def start_forward(self, model: int | None = None) -> bool:
        """Tell whether a kept weight is stale here. If on any rank, all must `drop_weights`."""
        return bool(_dc.start_forward(model))

    def end_forward(self, model: int | None = None) -> None:
        """Drop every gathered weight that is not persistent."""
        _dc.end_forward(model)

    def start_backward(self, is_accumulation_boundary: bool, model: int | None = None) -> None:
        """Say whether the coming backward pass reduces deferred gradients too."""
        _dc.start_backward(is_accumulation_boundary, model)

    def end_backward(self, model: int | None = None) -> None:
        """Reduce what is left in the buckets, and wait until `shard.grad` holds the mean."""
        _dc.end_backward(model)

    def flush_grads(self, model: int, deferred: bool = True) -> None:
        """Between passes, reduce the waiting gradients: all, or those no longer deferred."""
        _dc.flush_grads(model, deferred)

    def drop_weights(self, model: int | None = None) -> None:
        """Drop every gathered weight. Persistent ones are kept again after their next gather."""
        _dc.drop_weights(model)

    def reset(self, model: int | None = None) -> None:
        """Drop gathered weights and unreduced gradients. Parameters stay registered."""
        _dc.reset(model)

    def counters(self, model: int) -> Counters:
        """Return the bytes moved and held."""
        return Counters(*_dc.counters(model))

    def host_buffer(self, like: Tensor) -> Tensor:
        """Return flat room for `like` off its device: pinned memory, or a file for the CPU."""
        buffer: Tensor = _dc.host_buffer(like.detach())
        return buffer


def load_handle(load_library: Callable[[], object]) -> Handle:
    """Return the process's one handle. A library's ops cannot be registered a second time."""
    with _lock:
        if not _loaded:
            _check_namespace_is_free()
            load_library()
            _loaded.append(Handle(_register_python_side()))
        return _loaded[0]


def _check_namespace_is_free() -> None:
    taken = sorted(n for n in _torch.all_op_names() if n.startswith("dc::"))
    if taken:
        raise BuildError(
            "The torch.ops.dc namespace is already taken, so DeepCompile's runtime cannot load.\n"
            f"  It holds: {', '.join(taken[:4])}{', ...' if len(taken) > 4 else ''}.\n"
            "  DeepSpeed's DeepCompile uses the same name. Load only one of them in a process."
        )


def _fail(kind: str, message: str) -> None:
    if kind == "rank":
        raise _loaded[0].collective_error(
            f"A collective failed: {message}\n"
            "  Another rank has probably died or stalled. Its own output has the cause."
        )
    raise InputError(message)


def _token(like: Tensor) -> Tensor:
    return like.new_empty((), dtype=torch.uint8)


def _ticket(like: Tensor, *_: object) -> Tensor:
    return like.new_empty_strided(like.shape, [0] * like.dim())


def _register_python_side() -> torch.library.Library:
    library = torch.library.Library("dc", "FRAGMENT")
    library.impl("fail", _fail, "CompositeExplicitAutograd")
    fakes: dict[str, Callable[..., Tensor | None]] = {
        "prefetch_params_fused": lambda shards, *_: _token(shards[0]),
        "allgather_param": lambda shard, shape, dtype, *_: shard.new_empty(shape, dtype=dtype),
        "wait_allgather": lambda weight, shard: torch.ops.aten.alias(weight),
        "release_param": lambda weight, shard: None,
        "reduce_grad": lambda grad, shard, *_: _token(shard),
        "offload_tensor": _ticket,
        "wait_offload": _ticket,
        "reload_tensor": _ticket,
        "wait_reload": lambda ticket, order: torch.empty_permuted(
            ticket.shape, order, dtype=ticket.dtype, device=ticket.device
        ),
    }
    for name, fake in fakes.items():
        torch.library.register_fake(f"dc::{name}", fake, lib=library)
    for op in (_dc.prefetch_params_fused, _dc.release_param, _dc.reduce_grad):
        torch.fx.node.has_side_effect(op.default)
    return library
