"""What every op's front shares: registration with torch, and the choice to go round it."""

from __future__ import annotations

import typing
from collections import namedtuple
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Protocol, SupportsIndex, TypeVar, cast

import torch

from opbuild import _torch
from opbuild.errors import UnsupportedError
from opbuild.ops.signature import Parameter, Signature

if TYPE_CHECKING:
    from opbuild.authoring.builder import OpBuilder

__all__ = ["Call", "Op", "define", "needs_dispatcher", "operator"]

Kernels = TypeVar("Kernels")
Method = TypeVar("Method", bound=Callable[..., Any])

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_loaded: dict[tuple[type, str], Op[Any]] = {}
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_dispatch_modes = _torch.dispatch_modes
_transforms_active = _torch.transforms_active
_is_tracing = _torch.is_tracing
_any_autocast = _torch.any_autocast


class Op(Generic[Kernels]):
    """A front joined to one back end's kernels.

    A traced graph can hold a string but not an object, so it names the back end, and
    `Front.of(backend)` finds the kernels again when the graph runs.
    """

    _builder: OpBuilder | None = None
    """What loaded it, and can load it again in another process."""

    def __init__(self, backend: str, kernels: Kernels) -> None:
        self.backend = backend
        self.kernels = kernels
        self._announce()

    def _announce(self) -> None:
        for cls in type(self).__mro__:
            _loaded[cls, self.backend] = self

    @classmethod
    def of(cls, backend: str) -> Any:
        """The front of this class that was last loaded for a back end."""
        try:
            return _loaded[cls, backend]
        except KeyError:
            raise UnsupportedError(
                f"This graph calls {cls.__qualname__} on the back end {backend!r}, which this "
                "process has not loaded. Call opbuild.load_op for that op before running it."
            ) from None

    def __deepcopy__(self, memo: dict[int, object]) -> Op[Kernels]:
        # Loaded code belongs to the process, so a copied model shares it.
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self._builder is None:
            return super().__reduce_ex__(protocol)
        return self._builder.load, ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._announce()


class Call(Protocol):
    """The arguments of one call of an `operator`, as a named tuple."""

    def __getattr__(self, name: str) -> Any: ...


def needs_dispatcher(*tensors: torch.Tensor | None, autograd: bool = True) -> bool:
    """Whether a tracer, autograd or a tensor subclass has to see this call.

    When none does, a front calls its kernels directly, which saves several microseconds. A
    front that tells autograd of the call itself passes `autograd=False`.
    """
    if _is_compiling() or _dispatch_modes() or _transforms_active() or _is_tracing():
        return True
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN
            or (tensor.requires_grad and autograd and _is_grad_enabled())
            or tensor.is_neg()  # A lazy sign, which a raw pointer would miss.
        ):
            return True
    return False


def operator(
    name: str,
    *,
    check: Callable[[Call], Call | None] | None = None,
    fake: Callable[[Call], Any] | None = None,
    mutates_args: Collection[str] = (),
    types: Mapping[str, str] | None = None,
    has_kernel: bool = True,
) -> Callable[[Method], Method]:
    """Make a front's annotated method the inference op `torch.ops.opbuild.NAME`.

    As with `opbuild.op`, the body is the reference. The back end's method of the same name takes a
    `Call`. Where there is none, it returns NotImplemented, or a tensor is empty, the body runs.

    Args:
        check: Refuses a bad call. It may return `call._replace(...)`, with arguments normalised.
        fake: Allocates the results. By default the body runs on fake tensors.
        mutates_args: The tensors that are written.
        types: The schema's types for arguments that `check` normalises, such as "SymInt[]".
        has_kernel: If false, the body always runs, and calls `self.kernels` itself.
    """

    def decorate(body: Method) -> Method:
        hints = typing.get_type_hints(body)
        records = {key: found for key, hint in hints.items() if (found := _record_in(hint))}
        known = {**dict.fromkeys(records, "Tensor?"), **(types or {})}
        signature = Signature(body, mutates_args, known, is_method=True)
        record = cast(Any, namedtuple)("Call", signature.names)
        flat, values = _flattened(signature, records)
        has_keywords = signature.positional < len(signature.names)

        def reference(front: Op[Any], call: Any) -> Any:
            return body(front, **call._asdict()) if has_keywords else body(front, *call)

        def compute(front: Op[Any], call: Call, *tensors: torch.Tensor | None) -> Any:
            if _any_autocast():  # A back end's torch calls would change dtype, and its kernels not.
                with _torch.without_autocast():
                    return compute(front, call, *tensors)
            kernel = getattr(front.kernels, body.__name__, None) if has_kernel else None
            if kernel is None:
                return reference(front, call)
            for tensor in tensors:
                if tensor is not None and not tensor.numel():
                    return reference(front, call)
            result = kernel(call)
            return reference(front, call) if result is NotImplemented else result

        def gathered(arguments: tuple[Any, ...]) -> tuple[Op[Any], Call]:
            rest = iter(arguments)
            call = record._make(_regrouped(rest, records.get(key)) for key in signature.names)
            return owners[0].of(next(rest)), call

        def run(*arguments: Any) -> Any:
            tensors = [x for x in _torch.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
            return compute(*gathered(arguments), *tensors)

        def run_fake(*arguments: Any) -> Any:
            front, call = gathered(arguments)
            with _torch.without_autocast():
                return fake(call) if fake else reference(front, call)

        schema = signature.schema([*flat, Parameter("backend", "str")])
        given = [f"bool({p.name})" if p.type == "bool" else p.name for p in signature.parameters]
        tensors = [
            f"*({value} or ())" if parameter.is_list else value
            for parameter, value in zip(flat, values, strict=True)
            if parameter.holds_tensors
        ]
        method = signature.method(
            f"""
            _call = _record({", ".join(given)})
            {", ".join(signature.names)}, = _call = {"_check(_call) or " * bool(check)}_call
            _tensors = ({"".join(f"{tensor}, " for tensor in tensors)})
            if _needs_dispatcher(*_tensors):
                return _op({", ".join(values)}, self.backend)
            return _compute(self, _call, *_tensors)
            """,
            {
                "_record": record,
                "_check": check,
                "_needs_dispatcher": needs_dispatcher,
                "_op": define(name + schema, run, run_fake),
                "_compute": compute,
            },
        )
        owners: list[type[Op[Any]]] = []
        return cast(Method, _Member(method, owners))

    return decorate


class _Member:
    """Stands in a class body for a method that must know its class."""

    def __init__(self, method: Callable[..., Any], owners: list[type[Op[Any]]]) -> None:
        self._method, self._owners = method, owners

    def __set_name__(self, owner: type[Op[Any]], name: str) -> None:
        self._owners.append(owner)
        setattr(owner, name, self._method)


def _record_in(annotation: Any) -> Any:
    """The named tuple of tensors in `Record | None`, if that is the annotation."""
    return next((item for item in typing.get_args(annotation) if hasattr(item, "_fields")), None)


def _flattened(
    signature: Signature, records: Mapping[str, Any]
) -> tuple[list[Parameter], list[str]]:
    """The schema's parameters, with one for each field of a record, and an expression for each."""
    flat, values = [], []
    for parameter in signature.parameters:
        if (name := parameter.name) in records:
            flat += [Parameter(f"{name}_{field}", "Tensor?") for field in records[name]._fields]
            values += [f"({name} and {name}.{field})" for field in records[name]._fields]
        else:
            flat.append(parameter)
            values.append(name)
    return flat, values


def _regrouped(arguments: Iterator[Any], record: Any) -> Any:
    """The next argument, as the front took it."""
    if record is None:
        value = next(arguments)
        return tuple(value) if isinstance(value, list) else value
    fields = [next(arguments) for _ in record._fields]
    return None if fields[0] is None else record(*fields)


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Register `torch.ops.opbuild.NAME` for inference, and return it.

    `schema` is like "scale(Tensor x, Tensor(a!) out, str backend) -> ()". `run` and `fake` take
    its arguments; `run` finds its kernels with `Front.of(backend)`.
    """
    name, _, rest = schema.partition("(")
    arguments = _torch.parse_schema(schema).arguments
    written = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    op = torch.library.custom_op(f"opbuild::{name}", run, mutates_args=written, schema=f"({rest}")
    op.register_fake(fake)

    def backward(context: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # torch.compile traces backward even when it will never run, so the refusal is an op.
        first = next(grad for grad in grads if grad is not None)
        return tuple(
            _refuse_backward(first, name, *like) if like else None for like in context.likes
        )

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.likes = [
            (x.shape, x.dtype) if isinstance(x, torch.Tensor) and x.requires_grad else None
            for x in inputs
        ]

    if not written:
        op.register_autograd(backward, setup_context=remember)
    registered: Callable[..., Any] = getattr(torch.ops.opbuild, name).default
    return registered


@torch.library.custom_op("opbuild::refuse_backward", mutates_args=())
def _refuse_backward(
    grad: torch.Tensor, name: str, shape: list[int], dtype: torch.dtype
) -> torch.Tensor:
    raise UnsupportedError(
        f"opbuild's {name} is for inference only and has no backward. Train with the stock "
        "PyTorch layer, or run this call under torch.no_grad()."
    )


@_refuse_backward.register_fake
def _(grad: torch.Tensor, name: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return grad.new_empty(shape, dtype=dtype)
