"""Keeping torch.compile's caches honest. Only a traced call imports this, since it needs dynamo.

Those caches know an op by its name, and hold the shapes and the gradient that came from its body.
So each traced call leaves a digest of that code in the graph, as a node that compiles to nothing.
"""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from opbuild.authoring.op.registration import registered

_PLAIN = (str, bytes, int, float, complex, type(None), torch.dtype)

_library = torch.library.Library("opbuild", "FRAGMENT")
_library.define("defined_as(str digest) -> ()", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("defined_as", lambda digest: None, "CompositeImplicitAutograd")


def mark(name: str, revision: str) -> None:
    if digest := _digest(name, revision):
        torch.ops.opbuild.defined_as.default(digest)


@torch.compiler.assume_constant_result
def _digest(name: str, revision: str) -> str:
    if torch.compiler.is_exporting():  # An exported graph holds the op alone.
        return ""
    return hashlib.sha256(repr([*_of_op(name, set())]).encode()).hexdigest()[:32]


def _of_op(name: str, seen: set[int]) -> Iterator[object]:
    definition = registered[name].definition
    yield definition.strided, definition.autocast
    for place, backward in definition.backwards.items():
        # Which backward serves a call depends on whose kernels do.
        yield place, [*filter(_has_own_kernels(name), definition.kernels.builders)]
        yield from _facts(backward.function, (), seen)
    yield from _facts((definition.signature.function, definition.custom_fake), (), seen)


def _has_own_kernels(name: str) -> Any:
    kernels = registered[name].definition.kernels
    return lambda kind: kind in ("cpu", "cuda") and kernels.are_own(torch.device(kind))


def _facts(value: Any, names: tuple[str, ...], seen: set[int]) -> Iterator[object]:
    """The code and the constants that a value leads to. `names` are those that its user spells."""
    if isinstance(value, _PLAIN):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _facts(item, names, seen)
    elif isinstance(value, dict):
        yield from _facts([*value.items()], names, seen)
    elif isinstance(value, frozenset | set):
        yield sorted(repr(item) for item in value if isinstance(item, _PLAIN))
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        yield from _facts(value.co_consts, names, seen)
    elif isinstance(value, functools.partial):
        yield from _facts((value.func, value.args, value.keywords), names, seen)
    elif isinstance(value, torch.Tensor):
        yield value.shape, value.dtype, value.tolist()
    elif _is_stable(value):
        yield getattr(value, "__name__", None)
    elif (visit := hash((id(value), names))) not in seen:
        seen.add(visit)
        yield from _members(value, names, seen)


def _members(value: Any, names: tuple[str, ...], seen: set[int]) -> Iterator[object]:
    if isinstance(value, FunctionType):
        names = tuple(_names_in(value.__code__))
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__globals__.get(name) for name in names]
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, cells, used
        yield from _facts(parts, names, seen)
    elif (name := getattr(type(value), "_op_name", None)) in registered:
        yield from _of_op(name, seen)
    else:  # A module, a class or an instance.
        members = {**vars(type(value)), **getattr(value, "__dict__", {})}
        wanted = (*names, "__call__", "__func__", "__wrapped__", "forward", "backward")
        yield from _facts([members.get(name) for name in wanted], names, seen)
        yield from _facts(getattr(value, "__func__", None), names, seen)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_stable(value: Any) -> bool:
    """Whether it is torch's or Python's, whose versions the caches know."""
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    package = str(module).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names
