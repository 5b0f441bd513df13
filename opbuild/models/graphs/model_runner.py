"""The runner for the models of diffusers and transformers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from opbuild.models.families import model_of
from opbuild.models.fused.layout import Keeper
from opbuild.models.graphs.runner import GraphRunner
from opbuild.models.graphs.scan import Caller, package_of
from opbuild.models.graphs.state import Snapshot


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
        self._adapt = model_of(model).adapt
        self._keeper = Keeper(model)
        self._model = weakref.ref(model)

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not model_of(model := self._model()).suits_graphs(model, args, kwargs):
            return None
        if (call := super()._describe(args, kwargs)) is not None:
            self._keeper.take_back()
        return call

    def _objection(self, snapshot: Snapshot) -> str | None:
        for package, code in snapshot.foreign.items():
            if package != self._package and not snapshot.obstacle:
                return f"a replay would skip the Python code of {code}"
        return snapshot.obstacle
