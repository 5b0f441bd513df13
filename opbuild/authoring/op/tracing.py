"""Keeping torch.compile's caches honest. Only a traced call imports this, since it needs dynamo.

Those caches know an op by its name, and hold the shapes and the gradient that came from its body.
So each traced call leaves a digest of that code in the graph, as a node that compiles to nothing.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import sys
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from opbuild.authoring.op.registration import registered

Seen = dict[tuple[int, tuple[str, ...]], object]

_PLAIN = (str, bytes, int, float, complex, type(None), torch.dtype)

_library = torch.library.Library("opbuild", "FRAGMENT")
_library.define("defined_as(str digest) -> ()", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("defined_as", lambda digest: None, "CompositeImplicitAutograd")


def mark(name: str, revision: str) -> None:
    if digest := _digest(name, revision):
        torch.ops.opbuild.defined_as.default(digest)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _digest(name: str, revision: str) -> str:
    if torch.compiler.is_exporting():  # An exported graph holds the op alone.
        return ""
    return hashlib.sha256(repr([*_of_op(name, {})]).encode()).hexdigest()[:32]


def _of_op(name: str, seen: Seen) -> Iterator[object]:
    definition = registered[name].definition
    yield definition.strided, definition.autocast
    if definition.backwards:  # Which one serves a call depends on whose kernels do.
        kinds = [kind for kind in ("cpu", "cuda") if kind in definition.kernels.builders]
        yield [kind for kind in kinds if definition.kernels.are_own(torch.device(kind))]
    backwards = {place: backward.function for place, backward in definition.backwards.items()}
    yield from _facts((definition.signature.function, definition.custom_fake, backwards), (), seen)


def _facts(value: Any, names: tuple[str, ...], seen: Seen) -> Iterator[object]:
    """The code and the constants that a value leads to. `names` are those that its user spells."""
    if isinstance(value, _PLAIN):
        yield value
        return
    if isinstance(value, FunctionType):
        names = tuple(_names_in(value.__code__))
    if (id(value), names) not in seen:
        seen[id(value), names] = value  # Kept alive, so that no other object gets its id.
        if (name := getattr(type(value), "_op_name", None)) in registered:
            yield from _of_op(name, seen)
            return
        for part in _parts(value, names):
            yield from _facts(part, names, seen)


def _parts(value: Any, names: tuple[str, ...]) -> Iterable[Any]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, frozenset | set):
        return sorted(repr(item) for item in value if isinstance(item, _PLAIN))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType | staticmethod | classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if isinstance(value, torch.Tensor):  # Its values become a constant of the graph.
        return value.shape, value.dtype, value.is_meta or repr(value.tolist())
    if _is_stable(value):
        return getattr(value, "__name__", None), getattr(value, "__wrapped__", None)
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        used = [value.__globals__.get(name) for name in _names_in(value.__code__, "LOAD_GLOBAL")]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used
    members = {**vars(type(value)), **getattr(value, "__dict__", {})}  # A module, class or object.
    return [
        members.get(name) for name in (*names, "__call__", "__wrapped__", "forward", "backward")
    ]


def _names_in(code: CodeType, only: str = "") -> Iterator[str]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _names_in(step.argval, only)
        elif step.opcode in dis.hasname and only in ("", step.opname):
            yield step.argval


def _is_stable(value: Any) -> bool:
    """Whether it is torch's or Python's, whose versions the caches know."""
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    package = str(module).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names
