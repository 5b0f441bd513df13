"""Access to the native runtime, and the hooks that run before a backward pass."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from opbuild import _torch
from opbuild.deepcompile.errors import RankError
from opbuild.errors import InputError, UnsupportedError
from opbuild.plugin.selection import get_accelerator, load_op

if TYPE_CHECKING:
    from opbuild.ops.deepcompile.front import Handle

logger = logging.getLogger("opbuild.deepcompile")

_pre_backward_hooks: OrderedDict[int, Callable[[], object]] = OrderedDict()


@dataclass
class _Announcement:
    """What the user's own call of the prologue said, and the backward pass that took it up."""

    boundary: bool | None = None
    task: int | None = None


_announced = _Announcement()


def require_torch() -> None:
    """Raise UnsupportedError if this torch lacks a private name that sharded training uses."""
    for name in _torch._REQUIRED["Sharded training"]:
        getattr(_torch, name)


def is_deepcompile_supported() -> bool:
    """Tell whether sharded training can run here. Builds nothing."""
    builder = get_accelerator().create_op_builder("deepcompile")
    with contextlib.suppress(UnsupportedError):
        if dist.is_available() and builder is not None and builder.is_compatible():
            require_torch()
            return bool(_torch.is_dynamo_supported())
    return False


@functools.cache
def get_deepcompile_handle() -> Handle:
    """Return the runtime's handle, building the runtime on first use."""
    handle: Handle = load_op("deepcompile")
    handle.collective_error = RankError
    return handle


def is_backend_inductor(backend: object) -> bool:
    """Tell whether a `torch.compile` backend is inductor."""
    return isinstance(backend, str) and backend == "inductor"


def is_rank0() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def log_rank0(msg: str, enable: bool = False) -> None:
    """If `enable`, log `msg` at INFO on rank 0, or in a process that has no group."""
    if enable and is_rank0():
        logger.info("%s", msg)


def add_pre_backward_hook(hook: Callable[[], object]) -> RemovableHandle:
    """Call `hook()` before each backward pass, until the returned handle's `remove()`."""
    if not callable(hook):
        raise InputError(f"A pre-backward hook must be callable, not {type(hook).__name__}.")
    handle = RemovableHandle(_pre_backward_hooks)
    _pre_backward_hooks[handle.id] = hook
    return handle


def _run_hooks() -> None:
    for hook in list(_pre_backward_hooks.values()):
        hook()


def deepcompile_backward_prologue(is_gradient_accumulation_boundary: bool) -> None:
    """Run the hooks, and say whether the next backward pass ends an accumulation.

    A sharded model does this by itself. Calling it overrides `no_sync()` for one pass.
    """
    _run_hooks()
    get_deepcompile_handle().start_backward(is_gradient_accumulation_boundary)
    _announced.boundary, _announced.task = is_gradient_accumulation_boundary, None


def announce_backward(boundary: bool) -> bool:
    """Run the hooks, unless the user ran the prologue. Returns the boundary in force."""
    task = _torch.current_graph_task_id()
    if _announced.boundary is not None and _announced.task in (None, task):
        boundary, _announced.task = _announced.boundary, task
    else:
        _run_hooks()
    return boundary
