"""The decorator, and the object that it returns."""

from __future__ import annotations

import importlib
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, TypeVar

from opbuild.authoring.builder import HasBuilders, OpBuilder
from opbuild.authoring.op import comparing, eager, registration
from opbuild.authoring.op.arguments import Arguments
from opbuild.authoring.op.definition import Definition
from opbuild.authoring.op.gradients import Backward
from opbuild.authoring.op.kernels import Kernels, Sources, builder_for
from opbuild.errors import InputError, UnknownOpError, UnsupportedError
from opbuild.ops.signature import Signature

P = ParamSpec("P")
R = TypeVar("R")
Function = TypeVar("Function", bound=Callable[..., Any])

_operators: dict[str, Operator[Any, Any]] = {}


def op(
    name: str,
    /,
    *,
    mutates_args: Iterable[str] = (),
    strided: bool = False,
    autocast: bool = True,
    **kernels: Sources,
) -> Callable[[Callable[P, R]], Operator[P, R]]:
    """Make a torch op from an annotated function, whose body is the op's reference.

    The schema, the fake, the gradient and the path on devices without a kernel all come from the
    body. Nothing is compiled before the first call.

    Args:
        name: Like "mylib::rms_norm".
        mutates_args: The names of the tensors that the op writes.
        strided: Give the kernels tensors as they come, and not contiguous copies.
        autocast: Under autocast, give the kernels one floating dtype, and return the body's.
        kernels: For a device type such as `cpu` or `cuda`: a path, a list of paths or a builder
            class, whose sources export a function with the op's name and arguments; or such a
            function in Python, which launches kernels of NVRTC or Triton.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise InputError(
            f"{getattr(name, '__name__', name)!r} cannot name an op. Give a namespace and a name, "
            'as in @opbuild.op("mylib::rms_norm", cpu="rms_norm.cpp").'
        )
    written = [mutates_args] if isinstance(mutates_args, str) else list(mutates_args)

    def decorate(reference: Callable[P, R]) -> Operator[P, R]:
        if not inspect.isfunction(inspect.unwrap(reference)):
            raise InputError(f"{name}: {reference!r} is not a function. Decorate a `def`.")
        signature = Signature(reference, written)
        if signature.returns == "()" and not written:
            raise InputError(
                f"{name} returns nothing and writes nothing, so a compiler would drop it. Name the "
                'tensors that it writes, as in mutates_args=["out"].'
            )
        builders = {
            device_type: builder_for(name, inspect.unwrap(reference), device_type, given)
            for device_type, given in kernels.items()
            if given is not None
        }
        found = Kernels(name, signature, builders)
        return _operator(Definition(name, signature, found, strided, autocast))

    return decorate


class Operator(HasBuilders, Generic[P, R]):
    """What `opbuild.op` returns. Call it as the function that it decorates."""

    _op_name: ClassVar[str]
    _definition: Definition

    overload: Any
    """The registered `torch.ops.NAMESPACE.NAME.default`, as `torch.library.opcheck` takes it."""

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    @property
    def reference(self) -> Callable[P, R]:
        """The decorated function itself."""
        return self._definition.signature.function

    @property
    def builders(self) -> Mapping[str, type[OpBuilder]]:
        """The builder of the op's own kernels, for each device type."""
        return self._definition.kernels.builders

    @typing.overload
    def backward(self, function: str, /) -> Callable[[Function], Function]: ...
    @typing.overload
    def backward(self, function: Function, /) -> Function: ...
    def backward(self, function: Any, /) -> Any:
        """Give a faster gradient than autograd of the body: `@f.backward`, `@f.backward("cuda")`.

        The function takes a gradient for each result, then the op's arguments, and returns a
        gradient or None for each tensor parameter. After a `*` it may ask for `kernels` (all that
        the sources for this device export), `result`, and `needed` (the names that need one).
        """
        if isinstance(function, str):
            return lambda given: self._add_backward(given, function)
        return self._add_backward(function, None)

    def _add_backward(self, function: Function, device_type: str | None) -> Function:
        self._definition.backwards[device_type] = Backward(self._definition, function)
        self._definition.revise()
        return function

    def fake(self, function: Function, /) -> Function:
        """Give a function that allocates the results, for a body that branches on values."""
        self._definition.custom_fake = function
        self._definition.revise()
        return function

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        """Raise unless the kernel agrees with the body: in results, writes and gradients.

        It takes the op's arguments and changes none. `rtol` and `atol` replace the tolerance.
        """
        own = self._definition.signature.names
        rtol, atol = (None if key in own else kwargs.pop(key, None) for key in ("rtol", "atol"))
        comparing.check(self._definition, self._bound(args, kwargs), rtol, atol)

    def benchmark(self, /, *args: Any, **kwargs: Any) -> comparing.Timing:
        """Time a call of the op and of its body, without autograd."""
        return comparing.benchmark(self._definition, self, self._bound(args, kwargs))

    def _bound(self, args: Any, kwargs: Any) -> Arguments:
        bound = inspect.signature(self.reference).bind(*args, **kwargs)
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def __repr__(self) -> str:
        return f"<opbuild.op {self._op_name}{self._definition.signature.schema()}>"

    def __deepcopy__(self, memo: dict[int, object]) -> Operator[P, R]:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return find, (self.reference.__module__, self._op_name)


def find(module: str, name: str) -> Operator[Any, Any]:
    """The op of that name, which importing the module defines. Pickles call this."""
    if name not in _operators:
        importlib.import_module(module)
    if name not in _operators:
        raise UnknownOpError(
            f"The op {name} was pickled from {module}, which does not define it here. Run its "
            "definition before unpickling."
        )
    return _operators[name]


def _operator(definition: Definition) -> Operator[Any, Any]:
    """Run again, a definition updates its object, so that the models which hold it follow."""
    name, reference = definition.name, definition.signature.function
    registered = registration.register(definition)
    members = {"__call__": eager.caller(definition, registered), "_op_name": name}
    members |= {"__doc__": reference.__doc__, "__module__": reference.__module__}
    kind = type(reference.__name__, (Operator,), members)
    operator = _operators.get(name)
    if operator is None or _origin(operator.reference) != _origin(reference):
        if operator is not None:
            _retire(operator, reference)
        operator = _operators[name] = kind()
    operator.__class__, operator._definition, operator.overload = kind, definition, registered
    vars(operator).update(__name__=reference.__name__, __qualname__=reference.__qualname__)
    return operator


def _origin(function: Callable[..., Any]) -> tuple[str, str]:
    file = inspect.unwrap(function).__globals__.get("__file__")
    return file or function.__module__, function.__qualname__


def _retire(operator: Operator[Any, Any], successor: Callable[..., Any]) -> None:
    """Another function took the name. Running that in its place would be a wrong result."""
    message = (
        f"{operator.reference.__qualname__} is no longer the op {operator._op_name}: "
        f"{successor.__module__}.{successor.__qualname__} took that name. Give each its own."
    )

    def refuse(self: object, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(message)

    members = {"__call__": refuse, "__reduce__": refuse}
    operator.__class__ = type(type(operator).__name__, (type(operator),), members)
