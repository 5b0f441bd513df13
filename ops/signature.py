"""An annotated function, read once: its torch schema, and functions that take its arguments."""

from __future__ import annotations

import inspect
import linecache
import textwrap
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbuild.errors import InputError

_TYPES = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    torch.device: "Device",
}
_LISTED = ("Tensor", "Tensor?", "SymInt", "float", "bool")
_EMPTY = inspect.Parameter.empty


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    """As a schema spells it, such as "Tensor?" or "SymInt[]"."""
    default: Any = _EMPTY
    written: bool = False
    is_tuple: bool = False

    @property
    def holds_tensors(self) -> bool:
        return self.type.startswith("Tensor")

    @property
    def is_list(self) -> bool:
        return "[]" in self.type

    @property
    def is_optional(self) -> bool:
        return self.type.endswith("?")


class Signature:
    """A function's parameters and results in torch's terms.

    `types` gives the schema's type for the parameters whose annotations do not decide it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        written: Collection[str] = (),
        types: Mapping[str, str] | None = None,
        is_method: bool = False,
    ) -> None:
        self.function = function
        self._declared = list(inspect.signature(function).parameters.values())[is_method:]
        try:
            self.annotations = typing.get_type_hints(function, localns=_usual_names(function))
        except (NameError, AttributeError) as error:
            raise self._refusal(
                f"an annotation is unknown ({error}). Import it at the top"
            ) from None
        self.parameters = [self._read(p, p.name in written, types or {}) for p in self._declared]
        self.names = [parameter.name for parameter in self.parameters]
        tensors = [parameter.name for parameter in self.parameters if parameter.holds_tensors]
        for name in written:
            if name not in tensors:
                raise self._refusal(
                    f"{name!r} cannot be written. Name some of the tensors {tensors}"
                )
        self.returns = self._results()
        self.positional = sum(p.kind is not p.KEYWORD_ONLY for p in self._declared)

    def schema(self, parameters: Sequence[Parameter] | None = None) -> str:
        """Like "(Tensor x, float eps=1e-06) -> Tensor". Every argument can go by position."""
        spelled: list[str] = []
        in_tail = True
        for index, parameter in reversed(list(enumerate(parameters or self.parameters))):
            default = _literal(parameter.default)
            in_tail = in_tail and default is not None
            kind = parameter.type.replace("Tensor", f"Tensor(a{index}!)", parameter.written)
            spelled.append(f"{kind} {parameter.name}" + f"={default}" * in_tail)
        return f"({', '.join(reversed(spelled))}) -> {self.returns}"

    def apply(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Call a function with these parameters, given every argument in order."""
        # A graph gives a list for any sequence.
        given = [
            tuple(value) if parameter.is_tuple and isinstance(value, list) else value
            for parameter, value in zip(self.parameters, arguments, strict=True)
        ]
        count = self.positional
        return function(*given[:count], **dict(zip(self.names[count:], given[count:], strict=True)))

    def admits(self, results: Any) -> bool:
        """Whether the annotation describes these results."""
        if not isinstance(results, tuple | list):
            if results is None:
                return self.returns == "()"
            return self.returns == "Tensor" and isinstance(results, Tensor)
        if self.returns == "Tensor[]":
            return all(isinstance(item, Tensor) for item in results)
        kinds = self.returns.strip("()").split(", ")
        return len(results) == len(kinds) > 1 and all(
            isinstance(item, Tensor) or (item is None and kind == "Tensor?")
            for item, kind in zip(results, kinds, strict=True)
        )

    def method(self, body: str, names: Mapping[str, Any]) -> Callable[..., Any]:
        """A method with these parameters after `self`, which runs `body` among `names`.

        Python binds the arguments of a real function ten times as fast as any general code can,
        and torch.compile can trace it.
        """
        this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        if not any(p.kind is p.POSITIONAL_ONLY for p in self._declared):
            this = this.replace(kind=this.POSITIONAL_OR_KEYWORD)
        bare = [p.replace(annotation=_EMPTY, default=_EMPTY) for p in self._declared]
        header = inspect.Signature([this, *bare])
        source = f"def method{header}:\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        file = f"<opbuild: {self.function.__module__}.{self.function.__qualname__}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        scope = dict(names)
        exec(compile(source, file, "exec"), scope)
        made: Callable[..., Any] = scope["method"]
        given = [p for p in self._declared if p.default is not _EMPTY]
        made.__defaults__ = tuple(p.default for p in given if p.kind is not p.KEYWORD_ONLY)
        made.__kwdefaults__ = {p.name: p.default for p in given if p.kind is p.KEYWORD_ONLY}
        for attribute in ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__"):
            setattr(made, attribute, getattr(self.function, attribute))
        return made

    def _read(self, given: inspect.Parameter, written: bool, types: Mapping[str, str]) -> Parameter:
        name = given.name
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            raise self._refusal(f"an op cannot take {given}. Name each parameter, or take a list")
        if name == "self" or name.startswith("_"):
            raise self._refusal(f"a parameter cannot be called {name!r}. Rename it")
        if name not in self.annotations:
            raise self._refusal(f"{name} has no annotation. Write it like `{name}: Tensor`")
        kind = types.get(name) or _schema_type(self.annotations[name])
        if kind is None:
            raise self._refusal(
                f"an op cannot take {given}. Use Tensor, int, float, bool, str, torch.dtype, "
                "torch.device, a list of tensors or numbers, or one of those `| None`"
            )
        if given.default is None and not kind.endswith("?"):
            kind += "?"
        options = self.annotations[name], *typing.get_args(self.annotations[name])
        is_tuple = any(typing.get_origin(option) is tuple for option in options)
        return Parameter(name, kind, given.default, written, is_tuple)

    def _results(self) -> str:
        result = self.annotations.get("return", _EMPTY)
        items = typing.get_args(result)
        if result is type(None):
            return "()"
        if typing.get_origin(result) is tuple:
            kinds = [str(_schema_type(item)) for item in items]
            if len(kinds) > 1 and set(kinds) <= {"Tensor", "Tensor?"}:
                return f"({', '.join(kinds)})"
        elif (kind := _schema_type(result)) in ("Tensor", "Tensor[]"):
            return kind
        raise self._refusal(
            "annotate the result as Tensor, a tuple of two or more (each may be `| None`), "
            "list[Tensor] or None. A number is returned as a tensor"
        )

    def _refusal(self, message: str) -> InputError:
        return InputError(f"{self.function.__qualname__}: {message}.")


def _usual_names(function: Callable[..., Any]) -> dict[str, Any]:
    """For annotations whose imports are local, or only for the type checker."""
    defined = inspect.unwrap(function).__globals__
    usual = {"torch": torch, "Tensor": Tensor, "Sequence": Sequence}
    return {name: value for name, value in usual.items() if name not in defined}


def _schema_type(annotation: Any) -> str | None:
    origin, items = typing.get_origin(annotation), set(typing.get_args(annotation))
    if origin in (typing.Union, types.UnionType):
        kinds = {_schema_type(item) for item in items - {type(None)}}
        kind = "Scalar" if kinds - {"bool"} == {"SymInt", "float"} else _only(kinds)
        return kind and kind + "?" * (type(None) in items)
    if origin is typing.Literal:
        return _only({_schema_type(type(item)) for item in items})
    if origin in (list, tuple, Sequence):
        kind = _only({_schema_type(item) for item in items - {...}})
        return f"{kind}[]" if kind in _LISTED else None
    return _TYPES.get(annotation) if isinstance(annotation, type) else None


def _only(kinds: set[str | None]) -> str | None:
    return kinds.pop() if len(kinds) == 1 else None


def _literal(default: object) -> str | None:
    """A default as a schema spells it, if it can."""
    if default is None or type(default) in (bool, int, float):
        return None if repr(default).lstrip("-") in ("inf", "nan") else repr(default)
    if isinstance(default, str) and default.isascii() and default.isidentifier():
        return f'"{default}"'
    return None
