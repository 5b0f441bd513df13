"""Shows at run time that unchecked library code still computes what its fused forward does.

On trial, a fused forward uses no kernel of ours and calls every child, so it restates the stock
method in plain torch. Both then run on the call's own inputs. They must do the same operations on
the same operands, which finds a clamp that these values never reach, and give close results,
which finds a wrong view.
"""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from opbuild.models.fused.library_code import Code
from opbuild.models.graphs.scan import Scan, package_of
from opbuild.models.graphs.tree import CONSTANTS, NotCapturableError, flatten, rebuild
from opbuild.plugin.selection import get_accelerator

_UNCHECKED = "its code is not a version that opbuild has checked, and "
_COPIES = frozenset({"clone", "contiguous", "flatten", "float", "reshape"})
_LEADING = ("query", "key", "value")
_IN_PLACE = frozenset({"__setitem__", "__set__", "__iand__", "__ior__", "__ixor__"})

_on_trial = contextvars.ContextVar("on_trial", default=False)
on_trial = _on_trial.get


def _place(keyword: str) -> tuple[int, str]:
    """Attention's operands come in one order, whether by name or by position."""
    return _LEADING.index(keyword) if keyword in _LEADING else len(_LEADING), keyword


class _Operations(TorchFunctionMode):
    """Numbers each storage by the computation that filled it, so views and copies do not count."""

    def __init__(self) -> None:
        super().__init__()
        self.names: dict[int, str] = {}
        self._numbers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def number(self, value: Any) -> int:
        if isinstance(value, Tensor):
            return self._numbers.get(storage := value.untyped_storage(), id(storage))
        if isinstance(value, list | tuple):
            return hash(tuple(map(self.number, value)))
        return hash(repr(float(value) if isinstance(value, int) else value))

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        operands = [*args, *(kwargs[key] for key in sorted(kwargs, key=_place))]
        # Whether a default such as None, False or 0 is spelled out makes no difference.
        operands = [
            x for x in operands if not (x is None or (isinstance(x, int | float) and not x))
        ]
        numbers = [self.number(x) for x in operands]
        given = {x.untyped_storage() for x in operands if isinstance(x, Tensor)}
        result = function(*args, **kwargs)
        writes = name in _IN_PLACE or "out" in kwargs or kwargs.get("inplace")
        writes = writes or (name.endswith("_") and not name.endswith("__"))
        made = args[:1] if name in _IN_PLACE else result
        made = made if isinstance(made, tuple | list) else [made]
        storages = [x.untyped_storage() for x in made if isinstance(x, Tensor)]
        if name in ("item", "tolist", "__bool__", "__float__", "__int__", "__index__"):
            self.names[hash((name, *numbers))] = name
        for storage in storages:
            if writes or storage not in given:
                # A write to an input or a weight differs from the same operation out of place.
                label = name.rstrip("_") if storage in self._numbers else name
                self._numbers[storage] = self._operation(label, numbers)
        return result

    def _operation(self, name: str, numbers: list[int]) -> int:
        if name in _COPIES or (name in ("mul", "div") and numbers[1:] == [self.number(1)]):
            return numbers[0]
        number = hash((name, *(sorted(numbers) if name in ("add", "mul") else numbers)))
        self.names[number] = name
        return number


def _are_close(ours: Tensor, stock: Tensor) -> bool:
    # Another memory layout may select another kernel, which rounds otherwise or uses TF32.
    tolerance = 4 * max(torch.finfo(stock.dtype).eps, torch.finfo(torch.float16).eps)
    return bool((ours - stock).float().norm() <= tolerance * stock.float().norm())


def _compare(calls: Sequence[Callable[[], Any]]) -> str | None:
    _on_trial.set(True)
    runs = []
    for call in calls:
        with _Operations() as operations:
            result = call()
        if result is NotImplemented:
            return "this call gave no means of comparing the two"
        tensors = flatten(result, "results")[1]
        form = type(result), [(operations.number(x), x.shape, x.dtype) for x in tensors]
        runs.append((operations.names, form, tensors))
    (ours, our_form, our_tensors), (stock, stock_form, stock_tensors) = runs
    if other := [(ours | stock)[n] for n in (*stock, *ours) if (n in ours) != (n in stock)]:
        return f"it computes something else, starting at `{other[0]}`"
    if our_form != stock_form or not all(map(_are_close, our_tensors, stock_tensors)):
        return "it gives another result"
    return None


class Trials:
    """One module's verdicts. Those in its favour serve every module of its class."""

    def __init__(self) -> None:
        self.reason: str | None = None
        """Why the last call ran the stock code."""
        self._failed: dict[Hashable, str] = {}

    def allow(
        self, code: Code, module: nn.Module, fused: Callable[..., Any], arguments: object
    ) -> bool:
        """Whether this kind of call has passed a trial. Any branch may depend on the kind."""
        try:
            outline, tensors = flatten(arguments, "arguments")
        except NotCapturableError as error:
            self.reason = f"{_UNCHECKED}{error}"
            return False
        settings = [item for item in vars(module).items() if type(item[1]) in CONSTANTS | {float}]
        kind = outline, *settings, *map(type, module.children())
        if kind not in code.agreed and (code, kind) not in self._failed:
            if get_accelerator().is_capturing():
                return False
            if reason := _why_not_twice(module) or _try(module, fused, outline, tensors):
                self._failed[code, kind] = _UNCHECKED + reason
            else:
                code.agreed.add(kind)
        self.reason = None if kind in code.agreed else self._failed[code, kind]
        return self.reason is None


def _why_not_twice(module: nn.Module) -> str | None:
    """A trial adds two runs of the children, which nothing must notice."""
    scan = Scan(module.children())
    if scan.obstacle or scan.foreign.keys() - {package_of(type(module))}:
        return "it holds hooks or other code that a comparison would disturb"
    if any(isinstance(m, nn.Dropout) and m.training and m.p for m in module.modules()):
        return "its dropout is active"
    return None


def _try(module: nn.Module, fused: Any, outline: Any, tensors: list[Tensor]) -> str | None:
    args, kwargs = rebuild(outline, [tensor.clone() for tensor in tensors])
    calls = [lambda f=f: f(module, *args, **kwargs) for f in (fused, type(module).forward)]
    try:
        # An empty context hides the running call's batches, and transformers' hidden states.
        return contextvars.Context().run(_compare, calls)
    except Exception as error:
        return f"comparing the two raised {type(error).__name__}"
