"""What goes into and comes out of a sharded model's compiled forward."""

from __future__ import annotations

import copy
import dataclasses
import operator
import re
import weakref
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from opbuild import _torch
from opbuild.deepcompile.sharding.settings import Settings
from opbuild.deepcompile.sharding.startup import rare_collections
from opbuild.errors import InputError, OpBuildError

_RECOMPILES = 64  # beyond dynamo's limit a frame runs eagerly, perhaps on one rank only
_DTYPE_CLASH = re.compile(
    r"(?im)^(?=.*bfloat16)(?=.*(\bfloat(32|tensor)?\b|double|half)).*\b(same|but|match).*"
)


def place_inputs(inputs: Any, settings: Settings) -> Any:
    """Move tensors to the device, and cast floats to the compute dtype."""
    cast = settings.compute_dtype if settings.cast_inputs else None
    return _map_tensors(
        lambda tensor: tensor.to(settings.device, cast if tensor.is_floating_point() else None),
        inputs,
    )


def told_apart(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments, with an alias for a tensor that is given again, as `labels=input_ids` is.

    Dynamo would compile anew for that, and its search for the reason raises KeyError if an earlier
    call had a keyword that this one lacks.
    """
    seen: set[int] = set()

    def own(value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) in seen and not value.requires_grad:
            return value.detach()
        seen.add(id(value))
        return value

    return tuple(map(own, args)), {name: own(value) for name, value in kwargs.items()}


def _map_tensors(
    change: Callable[[Tensor], Tensor], value: Any, above: tuple[int, ...] = ()
) -> Any:
    """A container in which nothing changes stays the caller's own, which the model may write to."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # its batch sizes belong on the CPU
        moved = {k: change(v) for k, v in value._asdict().items() if v is not None}
        return value._replace(**moved | {"batch_sizes": value.batch_sizes})
    if id(value) in above:
        return value
    items, rebuild = _open(value)
    new = [_map_tensors(change, item, (*above, id(value))) for item in items]
    return value if all(map(operator.is_, new, items)) else rebuild(new)


def _open(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """A container's items, and a way to make one like it of others. Anything else has no items."""

    def filler(keys: Iterable[Any], put: Callable[[Any, Any, Any], None]) -> Any:
        def fill(items: list[Any]) -> Any:
            clone = copy.copy(value)
            for key, item in zip(keys, items, strict=True):
                put(clone, key, item)
            return clone

        return fill

    if isinstance(value, (dict, UserDict)):
        return list(value.values()), filler(list(value), operator.setitem)
    if isinstance(value, (list, UserList, deque)):
        return list(value), filler(range(len(value)), operator.setitem)
    if isinstance(value, tuple):
        return list(value), getattr(type(value), "_make", type(value))
    if isinstance(value, (SimpleNamespace, Namespace)) or dataclasses.is_dataclass(type(value)):
        names = [name for name in _attributes(value) if hasattr(value, name)]
        return [getattr(value, name) for name in names], filler(names, object.__setattr__)
    leaves = _torch.tree_leaves(value)  # whatever else torch has been taught to open
    if len(leaves) != 1 or leaves[0] is not value:
        return leaves, lambda items: _torch.tree_map(lambda _: items.pop(0), value)
    if isinstance(value, Mapping):
        return list(value.values()), lambda items: dict(zip(value, items, strict=True))
    return [], list


def _attributes(value: Any) -> list[str]:
    return list(vars(value) if hasattr(value, "__dict__") else value.__dataclass_fields__)


def blame_buffers(error: RuntimeError, model: nn.Module | None, settings: Settings) -> None:
    """Name the buffers that may have brought another dtype into an op that takes only one.

    They are not cast, because rotary frequencies and running statistics need their precision.
    """
    dtype = settings.compute_dtype
    if model is None or dtype is None or isinstance(error, OpBuildError):
        return
    names = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_floating_point() and buffer.dtype != dtype
        if not hasattr(module, "running_mean")
    ]
    cause = str(error).rpartition("got RuntimeError")[2]  # without what dynamo puts before it
    if names and (clash := _DTYPE_CLASH.search(cause)):
        raise InputError(
            f"An op got tensors of two dtypes: {clash[0].strip()[-200:]}\n"
            f"  compute_dtype={dtype} casts parameters, but not these buffers: "
            f"{', '.join(names[:8])}{', ...' * (len(names) > 8)}.\n"
            f"  Cast the one that meets the weights or activations, as in `buffer.to({dtype})`."
        ) from error


def call_compiled(compiled: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    config = _torch.dynamo_config
    before = config.recompile_limit, config.skip_nnmodule_hook_guards
    # Without guards on hooks, a block that has one would run the graph of a block that has none.
    config.recompile_limit, config.skip_nnmodule_hook_guards = max(before[0], _RECOMPILES), False
    try:
        with rare_collections():
            return compiled(*args, **kwargs)
    except _torch.BackendCompilerFailed as error:
        if isinstance(error.inner_exception, OpBuildError):
            raise error.inner_exception from None
        raise
    finally:
        config.recompile_limit, config.skip_nnmodule_hook_guards = before


def watch_outputs(result: Any) -> Callable[[], bool]:
    """Returns a test of whether the caller still holds more of the result than its loss."""
    tensors = [
        leaf for leaf in _torch.tree_leaves(result) if isinstance(leaf, Tensor) and leaf.dim()
    ]
    references = [weakref.ref(tensor) for tensor in tensors]
    return lambda: not references or any(reference() is not None for reference in references)
