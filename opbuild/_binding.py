"""The Python half of the light binding.

Built libraries call `declare` and `shortcuts` by name, and bundles outlive a release. So the name
of this module, and what those two take and give, can never change.
"""

from __future__ import annotations

import ast
import functools
import inspect
import math
import os
import sys
from typing import Any

from opbuild.errors import BuildError

Parameter = inspect.Parameter


def declare(
    name: str, types: str, signature: str, doc: str
) -> tuple[str, tuple[str, ...], tuple[object, ...], int, int]:
    """What a library keeps of an export that has a signature.

    That is its __doc__ in CPython's format, its names, its defaults, and how many parameters must
    and can be passed by position.
    """
    typed = signature_of(name, types, signature)
    parameters = list(typed.parameters.values())
    bare = [p.replace(annotation=p.empty, default=_readable(p.default)) for p in parameters]
    text = f"{name}{inspect.Signature(bare)}\n--\n\n{name}{typed}\n\n{inspect.cleandoc(doc)}"
    names = tuple(typed.parameters)
    return (
        text.rstrip(),
        names,
        tuple(names if p.default is p.empty else p.default for p in parameters),
        sum(p.kind is p.POSITIONAL_ONLY for p in parameters),
        sum(p.kind is not p.KEYWORD_ONLY for p in parameters),
    )


class _Source(str):
    """Text that a printed signature shows without quotes."""

    __repr__ = str.__str__


def signature_of(name: str, types: str, signature: str | None) -> inspect.Signature:
    """An export's signature. Its annotations are strings, such as "list[Tensor]"."""
    taken, _, result = types.partition(" -> ")
    kinds = _split(taken[1:-1])
    if signature is None:
        numbers = range(1, len(kinds) + 1)
        parameters = [Parameter(f"arg{i}", Parameter.POSITIONAL_ONLY) for i in numbers]
    else:
        parameters = _parse(name, signature)
    if len(parameters) != len(kinds):
        raise BuildError(
            f"{name}() takes {len(kinds)} arguments {taken}, but its signature {signature!r} "
            f"names {len(parameters)}.\n  Name each of them once in OPBUILD_EXPORT."
        )
    return inspect.Signature(
        [p.replace(annotation=_Source(kind)) for p, kind in zip(parameters, kinds, strict=True)],
        return_annotation=_Source(result),
    )


def _split(types: str) -> list[str]:
    """The items of "int, tuple[int, int]"."""
    items: list[str] = []
    for part in types.split(", ") if types else ():
        if items and items[-1].count("[") > items[-1].count("]"):
            items[-1] += f", {part}"
        else:
            items.append(part)
    return items


def _parse(name: str, signature: str) -> list[Parameter]:
    scope: dict[str, Any] = {"math": math, "inf": math.inf, "nan": math.nan}
    if "torch." in signature:
        import torch

        scope["torch"] = torch
    try:
        # The text is the op's own source, like the code that is being loaded.
        function = eval(f"(lambda {signature}: None)", scope)
        parameters = list(inspect.signature(function).parameters.values())
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise TypeError("C++ takes a fixed number of arguments")
    except (SyntaxError, NameError, AttributeError, TypeError, ValueError) as error:
        raise BuildError(
            f"{name}() has the signature {signature!r}, which cannot be used: {error}.\n"
            '  Give names and defaults as in Python, without types: "x, weight, eps=1e-6". '
            "A docstring comes after it."
        ) from None
    return parameters


def _readable(default: object) -> object:
    """A default as `inspect.signature` can read it from a builtin: an ASCII literal, or `...`."""
    if default is Parameter.empty:
        return default
    if default in (math.inf, -math.inf):
        return _Source("1e999" if default == math.inf else "-1e999")
    # Before Python 3.12, inspect drops the comma of (1,).
    text = ascii(list(default) if isinstance(default, tuple) and len(default) == 1 else default)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _Source("...")
    return _Source(text)


def shortcuts() -> tuple[Any, ...]:
    """Ways round torch's Python API, in the order in which detail/torch.h lists them."""
    if "torch._dynamo" not in sys.modules:
        return _shortcuts()
    # An op's first call may come from a compiled function, and Dynamo would then trace this one.
    return tuple(sys.modules["torch"].compiler.disable(_shortcuts)())


@functools.cache
def _shortcuts() -> tuple[Any, ...]:
    from opbuild import _torch

    allocators = (_torch.empty_strided_cpu, _torch.empty_strided_cuda)
    return (_torch.increment_version, *allocators, *(_storage_shortcut() or (0,) * 5))


def _storage_shortcut() -> tuple[int, ...] | None:
    """How to learn a storage's size, and whether a view is negated, with no call into Python.

    Torch's stable C functions tell the first, given the address of a tensor's pointer to its
    TensorImpl. The second is a bit in that TensorImpl. Both places are found by looking for known
    values in a tensor of the running torch. If one is not found, the binding asks through Python.
    """
    import ctypes

    import torch

    from opbuild import _torch

    def offset_of(value: int, address: int, size: int) -> int | None:
        offsets = range(0, size, 8)
        words = (ctypes.c_uint64.from_address(address + offset).value for offset in offsets)
        return next((at for at, word in zip(offsets, words, strict=True) if word == value), None)

    if _torch.empty_strided_cpu is None:
        return None
    probe = _torch.empty_strided_cpu((3,), (5,), torch.float32)  # No mode sees this.
    if (internals := _torch.tensor_internals(probe)) is None:
        return None
    impl, keys, lazy_keys = internals
    handle_offset = offset_of(impl, id(probe), type(probe).__basicsize__)
    keys_offset = offset_of(keys, impl, 256)
    if handle_offset is None or keys_offset is None:
        return None
    try:
        library = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
        getters = (library.aoti_torch_get_storage_size, library.aoti_torch_get_storage_offset)
    except (OSError, AttributeError):
        return None
    size = ctypes.c_int64()
    if (
        getters[0](ctypes.c_void_p(id(probe) + handle_offset), ctypes.byref(size))
        or size.value != 44
    ):
        return None
    addresses = (ctypes.cast(getter, ctypes.c_void_p).value or 0 for getter in getters)
    return (handle_offset, keys_offset, lazy_keys, *addresses)
