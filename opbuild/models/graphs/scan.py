"""Walks everything that a callable can read, and notes it twice.

The tokens describe the state by value, so equal states share their graphs. The other lists pair
live objects with copies, in a form that `state.Snapshot` compares without a Python loop.
"""

from __future__ import annotations

import dis
import enum
import functools
import numbers
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from opbuild.models.graphs.tree import CONSTANTS, PLAIN_TENSORS, NotCapturableError

_MODEL_LIBRARIES = frozenset({"diffusers", "transformers", "peft"})
# Their code reads only its arguments and the attributes of its objects.
_LIBRARIES = frozenset(
    {"torch", "opbuild", "huggingface_hub", "typing_extensions", *_MODEL_LIBRARIES}
    | sys.stdlib_module_names - {"__main__"}
)
# Their objects hold caches and locks that change without changing any result.
_OPAQUE = (
    *("opbuild.ops", "opbuild.builders", "opbuild.authoring", "opbuild.jit", "opbuild.cuda"),
    *("opbuild.accelerators", "opbuild.plugin.accelerator"),
    *("torch._dynamo", "torch._ops", "torch._library", "torch.distributed"),
    *("opbuild.models.fused.fusion", "opbuild.models.fused.trial"),
    *("triton", "logging", "threading", "typing"),
)
# Where `Module.compile` puts its result. A runner there leaves `forward` to accelerate and to the
# fused blocks, and torch leaves it out of copies and pickles.
RUNNER_SLOT = "_compiled_call_impl"
_SCALARS = CONSTANTS | {float}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_UNREAD_BY_FORWARD = frozenset(vars(torch.nn.Module())) - {
    *("training", "_parameters", "_buffers", "_modules", *_HOOKS)
}
_CALLED = ("forward", "__call__")
_LARGEST_ARRAY = 1 << 16
_ABSENT = object()


class Caller:
    """Has counters and caches of its own, and reads only what its roots lead to."""

    def _roots(self) -> tuple[object, ...]:
        raise NotImplementedError


class _Same:
    """Equals one object alone. It stands in for a tensor, whose `==` would compute."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


def _comparable(value: object) -> object:
    return _Same(value) if type(value) in PLAIN_TENSORS else value


def _copy(mapping: Any) -> dict[Any, Any]:
    return {name: _comparable(value) for name, value in mapping.items()}


def package_of(code: object) -> str:
    """Return the top-level package that defines a class or a function."""
    # functools.wraps falsifies a function's __module__.
    name = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    return str(name).partition(".")[0]


def _is_library(code: object) -> bool:
    return package_of(code) in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += _globals_read(inner)
    return tuple(dict.fromkeys(names))


class Scan:
    """One walk from some roots. It stops at the first thing that rules out graphs."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.tokens: list[object] = []
        self.obstacle: str | None = None
        self.foreign: dict[str, str] = {}
        """By package, the first code met that is not a known library's."""
        self.identities: list[object] = []
        """The objects whose `id` is among the tokens."""
        self.tensors: list[torch.Tensor] = []
        self.objects: list[object] = []
        self.attributes: list[dict[str, Any]] = []
        self.containers: list[object] = []
        self.contents: list[object] = []
        self.empties: list[object] = []
        self.ordered: list[dict[Any, Any]] = []
        self.probes: list[Callable[[], object]] = []
        self.readings: list[object] = []
        self.routes: dict[int, torch.nn.Module] = {}
        """The embeddings and the modules above them: these decide which indices are in range."""
        self.proxies: dict[int, object] = {}
        self._seen: dict[int, tuple[int, object]] = {}
        self._globals: set[int] = set()
        self._path: list[torch.nn.Module] = []
        try:
            # Users swap attention kernels by assigning to this module.
            self._namespace(vars(torch.nn.functional), patches=True)
            for root in roots:
                self._visit(root)
        except NotCapturableError as error:
            self.obstacle = str(error)
        except RecursionError:
            self.obstacle = "its state is nested too deeply to follow"

    def _where(self) -> str:
        names = [
            next((name for name, each in parent._modules.items() if each is child), "?")
            for parent, child in zip(self._path, self._path[1:], strict=False)
        ]
        return ".".join(names) or "the model"

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _SCALARS:
            self.tokens += (kind, value)
            return
        if id(value) in self._seen:
            self.tokens += ("again", self._seen[id(value)][0])
            if id(value) in self.routes:
                self.routes.update({id(module): module for module in self._path})
            return
        if kind is not tuple:
            self._seen[id(value)] = len(self._seen), value
        self.tokens.append(kind)
        if issubclass(kind, dict):
            self._dict(value)
            if kind.__module__ not in ("builtins", "collections"):
                # diffusers reads its configs through attributes, and sets some that way too.
                self._object(value)
        elif issubclass(kind, torch.Tensor):
            self._tensor(value)
        elif issubclass(kind, list | tuple | set | frozenset | deque):
            self._collection(value)
        elif issubclass(kind, torch.nn.Module):
            self._module(value)
        elif issubclass(kind, numbers.Number | enum.Enum | str):
            self.tokens.append(value)
        elif kind is types.FunctionType:
            self._function(value)
        elif kind is types.MethodType:
            self._visit((value.__func__, value.__self__))
        elif issubclass(kind, functools.partial):
            self._visit((value.func, value.args, value.keywords))
        elif issubclass(kind, Caller):
            self._visit(value._roots())
        elif issubclass(kind, type):
            self._class(value)
        else:
            self._other(value)

    def _identity(self, value: object) -> None:
        self.tokens.append(id(value))
        self.identities.append(value)

    def _watch(self, container: object, copy: object) -> None:
        self.containers.append(container)
        self.contents.append(copy)

    def _probe(self, read: Callable[[], object]) -> None:
        value = read()
        self.probes.append(read)
        self.readings.append(_comparable(value))
        self._visit(value)

    def _note_origin(self, code: Any) -> bool:
        package = package_of(code)
        if package in _LIBRARIES:
            return False
        if package not in self.foreign:
            self.foreign[package] = f"{code.__qualname__} (in {self._where()})"
        return True

    def _tensor(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in PLAIN_TENSORS or tensor.layout is not torch.strided:
            raise NotCapturableError(
                f"{self._where()} holds a {type(tensor).__name__} of layout {tensor.layout}, "
                "whose memory cannot be followed"
            )
        self.tensors.append(tensor)
        self._identity(tensor.untyped_storage())
        self.tokens += (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)

    def _dict(self, mapping: dict[Any, Any]) -> None:
        self.tokens.append(tuple(mapping))
        if not mapping:
            self.empties.append(mapping)
            return
        self._watch(mapping, _copy(mapping))
        if len(mapping) > 1:
            self.ordered.append(mapping)
        for value in list(mapping.values()):
            self._visit(value)

    def _collection(self, items: Any) -> None:
        self.tokens.append(len(items))
        if not isinstance(items, tuple | frozenset):
            self._watch(
                items, [*map(_comparable, items)] if isinstance(items, list) else items.copy()
            )
        for item in list(items):
            self._visit(item)

    def _watch_attributes(self, value: object) -> dict[str, Any]:
        attributes = dict(vars(value))
        self.objects.append(value)
        self.attributes.append(_copy(attributes))
        return attributes

    def _module(self, module: torch.nn.Module) -> None:
        self._path.append(module)
        attributes = self._watch_attributes(module)
        if isinstance(runner := attributes.get(RUNNER_SLOT), Caller):
            # With no cycle from a model through its runner, `del model` frees its memory at once.
            self.objects[-1] = self.proxies[id(module)] = weakref.proxy(module)
            self.attributes[-1][RUNNER_SLOT] = weakref.proxy(runner)
        self._visit(type(module))
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            self.routes.update({id(each): each for each in self._path})
        self._refuse_hooks(attributes)
        for name, value in attributes.items():
            if name not in _UNREAD_BY_FORWARD:
                self.tokens.append(name)
                self._visit(value)
        self.tokens.append("end")
        self._path.pop()

    def _refuse_hooks(self, attributes: dict[str, Any]) -> None:
        if "_hf_hook" in attributes:
            raise NotCapturableError(f"accelerate moves or offloads {self._where()}")
        tables = [attributes.get(name) for name in _HOOKS]
        tables.append(getattr(attributes.get("_diffusers_hook"), "hooks", None))
        for table in filter(None, tables):
            for hook in table.values():
                # These collect hidden states into the call's own result.
                if getattr(hook, "__module__", "") != "transformers.utils.output_capturing":
                    self._watch(table, dict(table))
                    name = getattr(hook, "__qualname__", type(hook).__qualname__)
                    raise NotCapturableError(
                        f"{self._where()} has the hook {name}, which a replay would skip"
                    )

    def _class(self, kind: type) -> None:
        self._identity(kind)
        if kind.__module__ == "builtins" or kind.__module__.startswith(_OPAQUE):
            return
        names = vars(kind)
        computes = any(name in names for name in _CALLED)
        self._namespace(names, values=self._note_origin(kind), patches=computes)
        self._visit(kind.__bases__)

    def _namespace(self, names: Any, *, values: bool = False, patches: bool = False) -> None:
        """Note which callables it holds, and walk into its values or users' patches if asked."""
        self._watch(names, _copy(names))
        for name, value in list(names.items()):
            if name.startswith("__") and name not in _CALLED:
                continue
            patched = patches and type(value) is types.FunctionType and not _is_library(value)
            if name in _CALLED or values or patched:
                self.tokens.append(name)
                self._visit(value)
            elif callable(value):
                self._identity(value)

    def _function(self, function: Any) -> None:
        self._identity(function)
        self._probe(functools.partial(getattr, function, "__code__"))
        self._visit(vars(function).get("__wrapped__"))
        names = function.__globals__
        if package_of(function) in _MODEL_LIBRARIES and id(names) not in self._globals:
            self._globals.add(id(names))
            self._namespace(names)
        if not self._note_origin(function):
            return
        self._visit((function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            self._probe(functools.partial(_cell_contents, cell))
        for name in _globals_read(function.__code__):
            self._probe(functools.partial(function.__globals__.get, name))

    def _other(self, value: Any) -> None:
        kind = type(value)
        if kind is property:
            self._visit(value.fget)
        elif kind in (staticmethod, classmethod):
            self._visit(value.__func__)
        elif kind.__module__ == "numpy" and hasattr(value, "tobytes"):
            if value.nbytes > _LARGEST_ARRAY:
                raise NotCapturableError(f"{self._where()} holds a NumPy array too large to watch")
            self._probe(value.tobytes)
        elif (
            issubclass(kind, types.ModuleType)
            or kind.__module__.startswith(_OPAQUE)
            or not (hasattr(value, "__dict__") or hasattr(kind, "__slots__"))
        ):
            if kind is torch.Generator:
                self.foreign.setdefault("random", f"a generator (in {self._where()})")
            self._identity(value)
        else:
            self._object(value)

    def _object(self, value: object) -> None:
        kind = type(value)
        attributes = self._watch_attributes(value) if hasattr(value, "__dict__") else {}
        self._visit(kind)
        if package_of(kind) not in _LIBRARIES or not attributes:
            for base in kind.__mro__:
                for name, member in vars(base).items():
                    if type(member) is types.MemberDescriptorType and not name.startswith("__"):
                        self._probe(functools.partial(getattr, value, name, _ABSENT))
        self.tokens.append(tuple(attributes))
        for item in attributes.values():
            self._visit(item)


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT
