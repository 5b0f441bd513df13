"""The object that stands in for one module's `forward`, and the tests of what is still stock."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from opbuild import _torch


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def stock_name(cls: type, method: str = "forward") -> str | None:
    """The import path of a class, or None if code from elsewhere has replaced its method."""
    return _stock_name(cls, getattr(cls, method, None))


@lru_cache(1024)
def _stock_name(cls: type, method: object) -> str | None:
    home = getattr(method, "__globals__", {}).get("__name__", "")
    # A library may wrap a method with its own decorators.
    return class_path(cls) if home.split(".")[0] == cls.__module__.split(".")[0] else None


def is_untouched(module: nn.Module) -> bool:
    """Whether calling the module runs its class's code, or our stand-in for it, and no other."""
    forward = module.__dict__.get("forward")
    return (
        not module._forward_hooks
        and not module._forward_pre_hooks
        and (
            forward is None
            or type(forward) is FusedForward
            # Removing an offload hook leaves the class's own method behind.
            or getattr(forward, "__func__", None) is type(module).forward
        )
    )


def is_stock(module: nn.Module | None, name: str) -> bool:
    """Whether fused code may do this module's work without calling it."""
    return module is not None and stock_name(type(module)) == name and is_untouched(module)


def runs(module: nn.Module, fused: Callable[..., Any]) -> bool:
    """Whether calling the module would go straight to this fused forward."""
    forward = module.__dict__.get("forward")
    return (
        type(forward) is FusedForward
        and forward.fused is fused
        and not forward.keeps_layout
        and is_stock(module, forward.name)
    )


def _observed() -> bool:
    """Whether something watches or rewrites the calls that a block would make."""
    return _torch.any_autocast() or _torch.is_observed()


def _needs_gradients(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad
        for value in chain(args, kwargs.values(), module.parameters())
    )


@lru_cache(1024)
def _takes(fused: Callable[..., Any], count: int, *names: str) -> bool:
    try:
        return bool(inspect.signature(fused).bind(None, *range(count), **dict.fromkeys(names)))
    except TypeError:
        return False


class FusedForward:
    """Calls `fused(module, ...)`, or the class's `forward` when that returns NotImplemented.

    A copied or unpickled model gets stand-ins for its own modules. The reference is weak so that
    deleting a model frees its memory at once, as it does for a stock one.
    """

    head_size: int | None = None

    def __init__(
        self, module: nn.Module, fused: Callable[..., Any], name: str, keeps_layout: bool
    ) -> None:
        path = class_path(type(module))
        # Pickles of version 0.1 name the library and the class alone.
        self.name = path if name == f"{path.split('.')[0]}.{type(module).__name__}" else name
        self.module = weakref.ref(module)
        self.fused: Callable[..., Any] | None = fused
        """None after an undo, for the sake of a hook that still holds this object."""
        self.keeps_layout = keeps_layout
        """Whether unknown code reads the result, and so must not meet a channels-last one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self.module(), self.fused, self.name, self.keeps_layout)

    @property
    def __wrapped__(self) -> Any:
        """The stock method, which also gives `inspect.signature` its answer."""
        module = self.module()
        return type(module).forward.__get__(module)  # type: ignore[union-attr]

    @property
    def __code__(self) -> Any:
        """`torch.export` reads this from a model's `forward`."""
        return self.__wrapped__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            raise ReferenceError("The module that this forward belongs to has been deleted.")
        result = NotImplemented
        if (
            not torch.compiler.is_compiling()
            and self.fused is not None
            and stock_name(type(module)) == self.name
            and _takes(self.fused, len(args), *kwargs)
            and not _observed()
            and not _needs_gradients(module, args, kwargs)
        ):
            result = self.fused(module, *args, **kwargs)
        if result is NotImplemented:
            result = type(module).forward(module, *args, **kwargs)
        return row_major(result) if self.keeps_layout else result


def row_major(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.contiguous()
    if type(result) is tuple:
        return tuple(map(row_major, result))
    if isinstance(getattr(result, "sample", None), Tensor):
        result.sample = result.sample.contiguous()
    return result
