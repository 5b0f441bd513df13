"""The object that stands in for one module's `forward`, and the tests of what is still stock."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from opbuild import _torch
from opbuild.models.fused import layout
from opbuild.models.fused.library_code import Code, code_of
from opbuild.models.fused.trial import Trials, on_trial
from opbuild.models.graphs.scan import RUNNER_SLOT

_repeated: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]] = (
    weakref.WeakKeyDictionary()
)
row_major_results = ContextVar("row_major_results", default=False)
"""Whether, for this call, every stand-in acts as one that `keeps_layout`."""
_Fused = TypeVar("_Fused", bound=Callable[..., Any])


def inlines(*paths: str) -> Callable[[_Fused], _Fused]:
    """Name the library's functions that a fused forward copies, beyond those its class reaches."""

    def mark(fused: _Fused) -> _Fused:
        vars(fused)["inlined"] = paths
        return fused

    return mark


def wraps_stock(fused: _Fused) -> _Fused:
    """Mark a fused forward that calls the stock one, and so copies no code."""
    vars(fused)["inlined"] = None
    return fused


class_path: Callable[[type], str] = lru_cache(1024)(lambda c: f"{c.__module__}.{c.__qualname__}")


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


def _forward_slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the module, or the hooks of accelerate and diffusers on it, hold its own `forward`."""
    attributes, stock = vars(module), type(module).forward
    slots = [(attributes, "forward"), (attributes, "_old_forward")]
    for reference in getattr(attributes.get("_diffusers_hook"), "_fn_refs", ()):
        slots += (vars(reference), "forward"), (vars(reference), "original_forward")
    return [
        (table, key)
        for table, key in slots
        if type(table.get(key)) is FusedForward or getattr(table.get(key), "__func__", 0) is stock
    ]


def own_forward(module: nn.Module) -> Any:
    """The class's method or its stand-in, under any hooks. None if other code has replaced it."""
    if "forward" not in vars(module):
        return module.forward
    return next((table[key] for table, key in _forward_slots(module)), None)


def is_inlined(module: nn.Module | None, name: str) -> bool:
    """Whether a fused forward whose `inlines` names this class may do the module's work."""
    return module is not None and stock_name(type(module)) == name and is_untouched(module)


def is_stock(module: Any, name: str) -> bool:
    """Whether a kernel may do this layer's work without calling it."""
    # Its code is not a checked one once anybody has replaced a method.
    cls: type = type(module)
    return class_path(cls) == name and is_untouched(module) and _is_checked(module, code_of(cls))


def _is_checked(module: nn.Module, code: Code) -> bool:
    return code.is_checked and module.__dict__.keys().isdisjoint(code.methods)


def runs(module: nn.Module, fused: Callable[..., Any]) -> bool:
    """Whether calling the module would go straight to this fused forward."""
    forward = module.__dict__.get("forward")
    return (
        type(forward) is FusedForward
        and forward.fused is fused
        and not (forward.keeps_layout or row_major_results.get())
        and is_inlined(module, forward.name)
        and not on_trial()
        and _is_checked(module, code_of(type(module), getattr(fused, "inlined", ())))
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


def _leave_compiled_blocks(model: nn.Module, names: list[str]) -> None:
    """torch.compile guards on the identity of a stand-in, so it would compile each block anew."""
    if model not in _repeated:
        _repeated[model] = weakref.WeakSet(m for m in model.modules() if type(m).__name__ in names)
    for block in [each for each in _repeated[model] if vars(each).get(RUNNER_SLOT)]:
        for module in block.modules():
            if type(forward := own_forward(module)) is FusedForward:
                forward._remove("torch.compile has it")
        _repeated[model].discard(block)


@lru_cache(1024)
def _members_of(cls: type) -> Mapping[str, Any]:
    """A live view. torch.compile can guard on one that we hold, and not on `cls.__dict__`."""
    return vars(cls)


class FusedForward:
    """Calls `fused(module, ...)`, or the class's `forward` when that returns NotImplemented.

    A copied or unpickled model gets stand-ins for its own modules. The reference is weak so that
    deleting a model frees its memory at once, as it does for a stock one.
    """

    head_size: int | None = None
    masks_keys = False
    build_jobs: Callable[..., Any] | None = None
    aside: Callable[[Any], str | None] = staticmethod(lambda module: None)
    _why_removed: str | None = None

    def __init__(
        self, module: nn.Module, fused: Callable[..., Any], name: str, keeps_layout: bool
    ) -> None:
        path = class_path(type(module))
        # Pickles of version 0.1 name the library and the class alone.
        self.name = path if name == f"{path.split('.')[0]}.{type(module).__name__}" else name
        self.module = weakref.ref(module)
        self.fused: Callable[..., Any] | None = fused
        """None after an undo, for the sake of a hook that still holds this object."""
        self.trials = Trials()
        self._definer = type(module) if "forward" in vars(type(module)) else None
        cls: type = type(module)
        self._members = _members_of(cls)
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

    def install(self) -> None:
        """Take the place of the module's own `forward`, under hooks too."""
        module: Any = self.module()
        vars(module).setdefault("forward", self)
        for table, key in _forward_slots(module):
            table[key] = self

    def _remove(self, reason: str | None = None) -> None:
        """Give the module its own `forward` back, under a hook too."""
        self.fused, self.keeps_layout, self._why_removed = None, False, reason
        if (module := self.module()) is None:
            return
        if vars(module).get("forward") is self:
            del vars(module)["forward"]
        for table, key in _forward_slots(module):
            if table[key] is self:
                table[key] = self.__wrapped__

    def _why_stock(self) -> str | None:
        """Say what has come about since `fuse` that has the stock code run."""
        module, inlined = self.module(), getattr(self.fused, "inlined", ())
        if module is None or self.fused is None:
            return self._why_removed
        if (reason := self.aside(module)) or inlined is None:
            return reason
        code = code_of(type(module), inlined)
        if name := code.replaced or next((n for n in code.methods if n in vars(module)), None):
            return f"{name} has been replaced"
        return None if code.is_checked else self.trials.reason

    def _stands_for_the_code(self, module: nn.Module, fused: Any, arguments: object) -> bool:
        if (inlined := getattr(fused, "inlined", ())) is None:
            return True
        code = code_of(type(module), inlined)
        if code.replaced or not module.__dict__.keys().isdisjoint(code.methods):
            return False
        return code.is_checked or self.trials.allow(code, module, fused, arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            raise ReferenceError("The module that this forward belongs to has been deleted.")
        cls, result, keeps_layout = type(module), NotImplemented, self.keeps_layout
        if not torch.compiler.is_compiling():
            keeps_layout = keeps_layout or row_major_results.get()
            layout.pin_if_captured(module)
            if names := getattr(cls, "_repeated_blocks", None):
                _leave_compiled_blocks(module, names)
            if _torch.in_forward_ad():
                # torch has no forward-mode derivative of a channels-last group norm.
                for conv in module.modules():
                    layout.give_back(conv)
            elif (
                self.fused is not None
                and stock_name(cls) == self.name
                and _takes(self.fused, len(args), *kwargs)
                and not _observed()
                and not _needs_gradients(module, args, kwargs)
                and self._stands_for_the_code(module, self.fused, (args, kwargs))
            ):
                result = self.fused(module, *args, **kwargs)
        if result is NotImplemented:
            # torch.compile cannot read an attribute of a class that is marked `allow_in_graph`.
            stock = self._members["forward"] if cls is self._definer else cls.forward
            result = stock(module, *args, **kwargs)
        return row_major(result) if keeps_layout else result


def row_major(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.contiguous()
    if type(result) is tuple:
        return tuple(map(row_major, result))
    if isinstance(getattr(result, "sample", None), Tensor):
        result.sample = result.sample.contiguous()
    return result
