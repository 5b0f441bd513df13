"""The runner for the models of diffusers and transformers."""

from __future__ import annotations

import functools
import numbers
import weakref
from collections.abc import Callable
from typing import Any

import torch

from opbuild.models.graphs.runner import GraphRunner
from opbuild.models.graphs.scan import Caller, package_of
from opbuild.models.graphs.state import Snapshot

# These turn a Python timestep into an int64 or float64 tensor. Other models round it.
_DENOISERS = frozenset({"UNet2DConditionModel", "ControlNetModel"})


def is_a(model: object, *names: str) -> bool:
    """Tell whether a model is of one of these library classes, without importing them."""
    return any(
        kind.__name__ in names and package_of(kind) in ("diffusers", "transformers")
        for kind in model.__class__.__mro__
    )


def _on_device(timestep: object, sample: object, takes_floats: bool) -> object:
    """Make the timestep an input of the graph, not a part of its key."""
    if not isinstance(sample, torch.Tensor):
        return timestep
    if isinstance(timestep, torch.Tensor):
        if timestep.device == sample.device or timestep.dim() or timestep.requires_grad:
            return timestep
        value, dtype = timestep.item(), timestep.dtype
    elif isinstance(timestep, numbers.Integral):
        value, dtype = int(timestep), torch.int64
    elif isinstance(timestep, float) and takes_floats:
        value, dtype = timestep, torch.float64
    else:
        return timestep
    # Unlike a copy from the host, a fill does not wait for the device.
    return torch.full((), value, dtype=dtype, device=sample.device)


def _invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The UNet would empty the caller's list of T2I-Adapter residuals, which a replay cannot do.
    residuals = kwargs.get("down_intrablock_additional_residuals")
    if type(residuals) is list:
        kwargs["down_intrablock_additional_residuals"] = residuals.copy()
    return function(*args, **kwargs)


class OwnerCall(Caller):
    """Calls a module, hooks and all, on behalf of the runner that the module holds."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnerCall, self._roots()

    def _roots(self) -> tuple[object, ...]:
        return (self._module(),)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        return module._call_impl(*args, **kwargs)


class ModelRunner(GraphRunner):
    """Runs eagerly while the model holds code that is neither a library's nor its own.

    Whoever plugs an attention processor into a pipeline expects it to run on every step.
    """

    def __init__(self, model: torch.nn.Module, function: Callable[..., Any], name: str) -> None:
        super().__init__(functools.partial(_invoke, function))
        self._name = name
        self._package = package_of(model.__class__)
        self._takes_floats = is_a(model, *_DENOISERS)
        self._has_timestep = self._takes_floats or is_a(model, "UNet2DModel")

    def _objection(self, snapshot: Snapshot) -> str | None:
        for package, code in snapshot.foreign.items():
            if package != self._package and not snapshot.obstacle:
                return f"a replay would skip the Python code of {code}"
        return snapshot.obstacle

    def _adapt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if not self._has_timestep:
            return args, kwargs
        sample = args[0] if args else kwargs.get("sample")
        if len(args) > 1:
            args = (sample, _on_device(args[1], sample, self._takes_floats), *args[2:])
        elif "timestep" in kwargs:
            timestep = _on_device(kwargs["timestep"], sample, self._takes_floats)
            kwargs = {**kwargs, "timestep": timestep}
        return args, kwargs
