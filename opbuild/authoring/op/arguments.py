"""A call's arguments and results: walking their tensors, checking them, and telling calls apart."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.errors import ArgumentTypeError, InputError
from opbuild.ops.signature import Parameter

Arguments = Sequence[Any]

_PLAIN = {Tensor, torch.nn.Parameter, int, float, bool, type(None)}
_INTEGERS = (numbers.Integral, torch.SymInt)
_REALS = (numbers.Real, torch.SymInt, torch.SymFloat)
_ACCEPTED: dict[str, tuple[Any, str]] = {
    "Tensor": (Tensor, "tensor"),
    "SymInt": (_INTEGERS, "int"),
    "float": (_REALS, "float"),
    "Scalar": (_REALS, "number"),
    "bool": ((bool, torch.SymBool), "bool"),
    "str": (str, "str"),
    "ScalarType": (torch.dtype, "torch.dtype"),
    "Device": (torch.device, "torch.device"),
}


class Slot:
    """Where a tensor stood."""


NAMES = {"_type": type, "_slot": Slot()}
"""What the expressions below refer to."""


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def are_plain(values: Iterable[Any]) -> bool:
    """Whether none is of a tensor subclass, or a tracer's stand-in for a tensor."""
    for value in values:
        if type(value) not in _PLAIN and (
            not are_plain(value)
            if isinstance(value, (list, tuple))
            else hasattr(value, "__torch_function__")
        ):
            return False
    return True


def mapped(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """The value with `function` applied to each tensor in it, or to each item of another kind."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [mapped(function, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def dense(tensor: Tensor) -> Tensor:
    """The tensor in row-major memory that holds its values; itself if it already is."""
    return resolved(tensor.contiguous())


def resolved(tensor: Tensor) -> Tensor:
    """Without a lazy sign or conjugation, which a raw pointer would miss."""
    return tensor.resolve_conj().resolve_neg()


def unshared(results: Any, arguments: Arguments) -> Any:
    """Results that own dense memory, as torch requires of an op's."""
    taken = tensors_in(arguments)

    def own(tensor: Tensor) -> Tensor:
        shared = any(_torch.is_alias_of(tensor, other) for other in taken)
        if shared or not tensor.is_contiguous() or tensor.storage_offset():
            tensor = tensor.clone()
        taken.append(tensor)
        return resolved(tensor)

    return mapped(own, results)


def check_types(op: str, parameters: Sequence[Parameter], arguments: Arguments) -> None:
    for parameter, value in zip(parameters, arguments, strict=True):
        if value is None and parameter.is_optional:
            continue
        item_type = parameter.type.partition("[")[0]
        accepted, wanted = _ACCEPTED[item_type.rstrip("?")]
        if not parameter.is_list:
            fits = isinstance(value, accepted)
        else:
            wanted = f"list of {wanted}s"
            fits = isinstance(value, list | tuple) and all(
                isinstance(item, accepted) or (item is None and "?" in item_type) for item in value
            )
        if not fits:
            raise ArgumentTypeError(
                f"{op}: {parameter.name} must be a{'n' * (wanted == 'int')} {wanted}, and is "
                f"{'a tensor' if isinstance(value, Tensor) else repr(value)[:80]}."
            )


def device_of(op: str, parameters: Sequence[Parameter], arguments: Arguments) -> torch.device:
    """The one device of a call's tensors, which must be dense."""
    first: tuple[str, torch.device] | None = None
    for parameter, value in zip(parameters, arguments, strict=True):
        for tensor in tensors_in([value]):
            if tensor.layout != torch.strided or tensor.is_nested:
                raise InputError(
                    f"{op}: {parameter.name} is sparse or nested. Make it dense first."
                )
            first = first or (parameter.name, tensor.device)
            if tensor.device != first[1]:
                raise InputError(
                    f"{op}: {first[0]} is on {first[1]} and {parameter.name} is on "
                    f"{tensor.device}. Move them to one device with .to()."
                )
    named = (value for value in arguments if isinstance(value, torch.device))
    return first[1] if first else next(named, torch.device("cpu"))


def key_source(parameters: Sequence[Parameter], strided: bool) -> str:
    """An expression for what decides the plan of a call.

    A float's value is left out, or a learning rate would make a new plan at every step.
    """

    def of_tensor(x: str) -> str:
        layout = "stride" if strided else "is_contiguous"
        return (
            f"_type({x}), {x}.shape, {x}.dtype, {x}.device, {x}.{layout}(), {x}.requires_grad, "
            f"{x}.is_neg()"
        )

    def of(parameter: Parameter) -> str:
        name = parameter.name
        is_real = parameter.type.startswith(("float", "Scalar")) and "Type" not in parameter.type
        if parameter.holds_tensors and parameter.is_list:
            part = f"(*[None if _x is None else ({of_tensor('_x')}) for _x in {name}],)"
        elif parameter.holds_tensors:
            part = of_tensor(name)
        elif parameter.is_list:
            part = f"(*[_type(_x) for _x in {name}],)" if is_real else f"(*{name},)"
        else:
            return f"_type({name})" if is_real else name
        return f"None if {name} is None else ({part})" if parameter.is_optional else part

    return "".join(f"{of(parameter)}, " for parameter in parameters)


def tensors_source(parameters: Sequence[Parameter]) -> str:
    """An expression for two lists: the tensors that a call writes, and those that it only reads."""

    def of(parameter: Parameter) -> str:
        if parameter.type == "Tensor":
            return parameter.name
        items = f"{parameter.name} or ()" if parameter.is_list else f"[{parameter.name}]"
        return f"*[_x for _x in {items} if _x is not None]"

    tensors = [parameter for parameter in parameters if parameter.holds_tensors]
    groups = ([of(p) for p in tensors if p.written == written] for written in (True, False))
    return ", ".join(f"[{', '.join(group)}]" for group in groups)


def template_source(parameters: Sequence[Parameter]) -> str:
    """An expression for the arguments, with a `Slot` for each tensor."""

    def of(parameter: Parameter) -> str:
        name = parameter.name
        if not parameter.holds_tensors:
            return name
        part = f"[None if _x is None else _slot for _x in {name}]" if parameter.is_list else "_slot"
        return f"None if {name} is None else {part}"

    return "".join(f"{of(parameter)}, " for parameter in parameters)
