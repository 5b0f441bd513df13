"""What goes into and comes out of a sharded model's compiled forward."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.deepcompile.sharding.settings import Settings
from opbuild.errors import OpBuildError

_RECOMPILES = 64  # beyond dynamo's limit a frame runs eagerly, perhaps on one rank only


def place_inputs(inputs: Any, settings: Settings) -> Any:
    """Move tensors to the device, and cast floats to the compute dtype."""

    def target(tensor: Tensor) -> tuple[torch.device, torch.dtype]:
        cast = settings.compute_dtype if tensor.is_floating_point() else None
        return settings.device, cast or tensor.dtype

    tensors = [leaf for leaf in _torch.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    if all(target(tensor) == (tensor.device, tensor.dtype) for tensor in tensors):
        return inputs  # the caller's own containers, which the model may write to
    return _torch.tree_map_only(Tensor, lambda tensor: tensor.to(*target(tensor)), inputs)


def call_compiled(compiled: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    config = _torch.dynamo_config
    limit = config.recompile_limit
    config.recompile_limit = max(limit, _RECOMPILES)
    try:
        return compiled(*args, **kwargs)
    except _torch.BackendCompilerFailed as error:
        if isinstance(error.inner_exception, OpBuildError):
            raise error.inner_exception from None
        raise
    finally:
        config.recompile_limit = limit


def watch_outputs(result: Any) -> Callable[[], bool]:
    """Returns a test of whether the caller still holds more of the result than its loss."""
    tensors = [
        leaf for leaf in _torch.tree_leaves(result) if isinstance(leaf, Tensor) and leaf.dim()
    ]
    references = [weakref.ref(tensor) for tensor in tensors]
    return lambda: not references or any(reference() is not None for reference in references)
