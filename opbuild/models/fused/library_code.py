"""The code that a fused forward stands in for: what it is, and whether it is still the same."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Hashable, Iterator
from itertools import repeat
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from opbuild.models.fused.checked import CHECKED
from opbuild.models.graphs.scan import package_of

_TORCH_FOLDER = os.path.dirname(torch.Tensor.backward.__code__.co_filename) + os.sep
_CHECKED = frozenset(" ".join(CHECKED.values()).split())
_NONE = repeat(None)


class Code:
    """A class's `forward`, and the methods, helpers and `torch.nn.functional` names it reaches.

    torch's functions, and a library's utilities such as `deprecate`, are trusted to do what their
    names say for as long as nobody replaces them. The rest is known by its text.
    """

    def __init__(self, cls: type, inlined: tuple[str, ...]) -> None:
        self.replaced: str | None = None
        """A name that holds code from outside the library."""
        self.methods: list[str] = []
        """An instance could override these."""
        self.agreed: set[Hashable] = set()
        """The kinds of call in which it has passed a trial."""
        self._cls, self._library = cls, package_of(cls)
        self._owners: list[object] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._parts: list[object] = []
        self._follow(cls, "forward")
        for path in inlined:
            owner, _, name = path.rpartition(".")
            try:
                self._follow(pkgutil.resolve_name(owner), name)
            except (ImportError, AttributeError):
                self.replaced = path
        parts = [_text(*part) if type(part) is tuple else part for part in self._parts]
        self.digest = (
            None if None in parts else hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
        )
        """The same on every version of Python. None if some of the text cannot be had."""
        self.is_checked = not self.replaced and (
            self._library == "torch" or self.digest in _CHECKED
        )

    def holds(self) -> bool:
        return self._values == list(map(getattr, self._owners, self._names, _NONE))

    def _watch(self, owner: object, name: str) -> Any:
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(value := getattr(owner, name, None))
        return value

    def _follow(self, owner: Any, name: str) -> None:
        if (owner, name) in zip(self._owners, self._names, strict=True):
            return
        value = self._watch(owner, name)
        if owner is self._cls and name != "forward":
            self.methods.append(name)
        if owner is not F and not isinstance(owner, type) and not callable(value):
            self._parts.append(f"{name}={value if type(value) in (bool, int, float) else ''}")
        elif package_of(value) == self._library != "torch":
            while value is not None:
                self._read(value, owner, name)
                value = getattr(value, "__wrapped__", None)
        elif not is_torchs(value, name):
            self.replaced = self.replaced or f"{owner.__name__}.{name}"
        elif isinstance(owner, type):
            self._read(value, owner, name)

    def _read(self, function: Any, owner: Any, name: str) -> None:
        if type(function) is not FunctionType:
            self._parts.append(f"{name}:{getattr(function, '__name__', '')}")
            return
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if home is None or "utils" in home.__name__:
            return
        code = self._watch(function, "__code__")
        defaults = self._watch(function, "__defaults__")
        if self._library != "torch":
            self._parts += (f"{name}{defaults}", (home, code))
        names = sorted({each for inner in _nested(code) for each in inner.co_names})
        found = {each: vars(home)[each] for each in names if each in vars(home)}
        uses_functional = "functional" in names or any(value is F for value in found.values())
        classes = [c for c in getattr(owner, "__mro__", ()) if c.__module__ == owner.__module__]
        for each in names:
            if each in found and not isinstance(found[each], ModuleType | type):
                self._follow(home, each)
            if any(each in vars(c) for c in classes) and callable(getattr(owner, each)):
                self._follow(owner, each)
            # The fused blocks call a replaced attention function themselves.
            if uses_functional and each in _FUNCTIONAL - {"scaled_dot_product_attention"}:
                self._follow(F, each)


_FUNCTIONAL = frozenset(n for n, v in vars(F).items() if not isinstance(v, ModuleType | type))
_codes: dict[tuple[type, tuple[str, ...]], Code] = {}


def code_of(cls: type, inlined: tuple[str, ...] = ()) -> Code:
    """What an instance of this class would run now. `inlined` adds functions, by import path."""
    code = _codes.get((cls, inlined))
    if code is None or not code.holds():
        code = _codes[cls, inlined] = Code(cls, inlined)
    return code


def is_torchs(value: Any, name: str) -> bool:
    """Whether this is the function that torch itself defines under this name."""
    if type(value) is FunctionType:
        return value.__name__ == name and value.__code__.co_filename.startswith(_TORCH_FOLDER)
    return type(value) is BuiltinFunctionType and value.__name__ == name


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)


@functools.cache
def _file_of(module: ModuleType) -> tuple[list[str], list[CodeType]]:
    loader: Any = module.__spec__ and module.__spec__.loader
    try:
        source, code = loader.get_source(module.__name__), loader.get_code(module.__name__)
        return [f"{line}\n" for line in source.split("\n")], list(_nested(code))
    except (AttributeError, ImportError, OSError, SyntaxError):
        return [], []


@functools.cache
def _text(module: ModuleType, code: CodeType) -> str | None:
    lines, codes = _file_of(module)
    # The file may have changed since the import, or the function may never have come from it.
    return "".join(inspect.getblock(lines[code.co_firstlineno - 1 :])) if code in codes else None
