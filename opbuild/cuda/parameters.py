"""Checking Python's arguments against a kernel's parameters, and packing them.

A parameter's type is a dict with a `kind`, a C++ `name` and a `size`, and perhaps `const`. A
"number" has a `dtype`; a "pointer" has `to`; an "array" has `count` and `of`; a "struct" has
`fields`, each a name, an offset and a type. A "tensor map" and an "opaque" type have no more.
"""

from __future__ import annotations

import ctypes
import numbers
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from opbuild.cuda.launch import LATE, Frame
from opbuild.cuda.tensor_map import TensorMap
from opbuild.errors import InputError

Type = Mapping[str, Any]
Parameters = Sequence[tuple[str, Type]]

FORMATS = {
    "bool": "?", "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i",
    "uint32": "I", "int64": "q", "uint64": "Q", "float16": "e", "float32": "f", "float64": "d",
}  # fmt: skip
_ELEMENTS = {
    "char": "int8", "uchar": "uint8", "short": "int16", "ushort": "uint16", "int": "int32",
    "uint": "uint32", "long": "int64", "ulong": "uint64", "longlong": "int64",
    "ulonglong": "uint64", "float": "float32", "double": "float64", "__half": "float16",
    "__nv_bfloat16": "bfloat16",
}  # fmt: skip
# CUDA's vector types go by name: the debug information lacks their alignment, and often more.
_VECTORS = {f"{name}{n}": (dtype, n) for name, dtype in _ELEMENTS.items() for n in (2, 4)}


def dtypes_of(to: Type) -> tuple[torch.dtype, ...]:
    """Those that a pointer to a type takes, the usual one first. Empty if any will do."""
    found = {leaf.get("dtype", "uint64" * (leaf["kind"] == "pointer")) for leaf in _leaves(to)}
    if len(found) != 1 or not (name := found.pop()):
        return ()
    if name in ("int8", "uint8"):
        return tuple(dict.fromkeys([getattr(torch, name), torch.uint8, torch.int8, torch.bool]))
    # torch does little with unsigned tensors, so people keep such data in signed ones.
    return tuple(getattr(torch, n) for n in dict.fromkeys([name.removeprefix("u"), name]))


def alignment_of(to: Type) -> int:
    if to["name"] in _VECTORS:
        dtype, count = _VECTORS[to["name"]]
        return min(int(getattr(torch, dtype).itemsize) * count, 16)
    if to["kind"] in ("struct", "array"):
        parts = [to["of"]] if "of" in to else [field for _, _, field in to["fields"]]
        return max(map(alignment_of, parts), default=1)
    return {"opaque": 1, "tensor map": 64}.get(to["kind"]) or int(to["size"])


def _leaves(kind: Type) -> Iterator[Type]:
    if kind["name"] in _VECTORS:
        yield {"kind": "number", "dtype": _VECTORS[kind["name"]][0]}
    elif kind["kind"] == "array":
        yield from _leaves(kind["of"])
    elif kind["kind"] == "struct":
        for _, _, field in kind["fields"]:
            yield from _leaves(field)
    else:
        yield kind


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, TensorMap):
        yield from tensors_in(value.base)
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def is_on(tensor: torch.Tensor, index: int) -> bool:
    return tensor.is_cuda and tensor.get_device() == index


class Packed:
    """One call's arguments, checked, as a frame's bytes."""

    def __init__(
        self,
        name: str,
        parameters: Parameters,
        frame: Frame,
        arguments: Sequence[object],
        index: int,
        strided: bool,
    ) -> None:
        self._name, self._index, self._strided = name, index, strided
        self.fixed = bytearray(frame.size)
        self.late: list[tuple[int, str]] = []
        self.written: list[torch.Tensor] = []
        """The tensors that the kernel may write."""
        if len(arguments) != len(parameters):
            declared = ", ".join(f"{kind['name']} {label}".strip() for label, kind in parameters)
            raise InputError(
                f"{name}({declared}) takes {len(parameters)} arguments, and got {len(arguments)}."
            )
        for i, ((label, kind), value) in enumerate(zip(parameters, arguments, strict=True)):
            self._put(label or f"argument {i + 1}", kind, frame.offsets[i], value)

    def _refuse(self, label: str, kind: Type, fault: str) -> InputError:
        return InputError(f"{self._name}: {label} ({kind['name']}) {fault}.")

    def _put(self, label: str, kind: Type, at: int, value: Any) -> None:
        if kind["kind"] == "number":
            self._put_number(label, kind, at, value)
        elif value is None:
            return
        elif kind["kind"] == "pointer":
            self._put_address(label, kind, at, value, kind["to"])
        elif isinstance(value, bytes | ctypes.Structure | ctypes.Union):
            if len(data := bytes(value)) != kind["size"]:
                raise self._refuse(label, kind, f"has {kind['size']} bytes, and got {len(data)}")
            self.fixed[at : at + len(data)] = data
        elif kind["kind"] == "tensor map":
            self._put_map(label, kind, at, value)
        elif kind["kind"] == "array":
            if not isinstance(value, list | tuple) or len(value) != kind["count"]:
                raise self._refuse(label, kind, f"takes a list of {kind['count']}, not {value!r}")
            for i, item in enumerate(value):
                self._put(f"{label}[{i}]", kind["of"], at + i * kind["of"]["size"], item)
        elif kind["kind"] == "struct":
            self._put_struct(label, kind, at, value)
        else:
            raise self._refuse(label, kind, f"takes {kind['size']} bytes, or a ctypes.Structure")

    def _put_struct(self, label: str, kind: Type, at: int, value: Any) -> None:
        names = [name for name, _, _ in kind["fields"]]
        if hasattr(value, "_asdict"):
            value = value._asdict()
        if isinstance(value, Mapping):
            if value.keys() != set(names):
                lacking = [f"lacks {name}" for name in names if name not in value]
                extra = [f"has no field {name}" for name in value if name not in names]
                raise self._refuse(label, kind, " and ".join(lacking + extra))
            value = [value[name] for name in names]
        if not isinstance(value, list | tuple) or len(value) != len(names):
            raise self._refuse(label, kind, f"takes a dict or a tuple of {', '.join(names)}")
        for (name, offset, field), item in zip(kind["fields"], value, strict=True):
            self._put(f"{label}.{name}", field, at + offset, item)

    def _put_number(self, label: str, kind: Type, at: int, value: Any) -> None:
        dtype, form = kind["dtype"], FORMATS.get(kind["dtype"])
        if value is LATE and form:
            self.late.append((at, form))
            return
        whole = "float" not in dtype
        if not isinstance(value, numbers.Integral if whole else numbers.Real):
            wanted = "a whole number" if whole else "a number"
            hint = ": pass its item()" * isinstance(value, torch.Tensor)
            raise self._refuse(label, kind, f"takes {wanted}, not a {type(value).__name__}{hint}")
        if form is None:  # bfloat16 and float8, which torch knows how to round.
            bits = torch.tensor([float(value)], device="cpu").to(getattr(torch, dtype))
            self.fixed[at : at + kind["size"]] = bytes(bits.view(torch.uint8).tolist())
            return
        try:
            if dtype == "bool" and value not in (0, 1):
                raise OverflowError
            struct.pack_into(f"<{form}", self.fixed, at, value)
        except (struct.error, OverflowError):
            raise self._refuse(label, kind, f"cannot hold {value!r}") from None

    def _put_map(self, label: str, kind: Type, at: int, value: Any) -> None:
        if not isinstance(value, TensorMap):
            raise self._refuse(label, kind, f"takes a TensorMap, not a {type(value).__name__}")
        if fault := value._fault():
            shape = f"{tuple(value.sizes)}, {tuple(value.strides)} and {tuple(value.box)}"
            raise self._refuse(label, kind, f"{fault}. Its sizes, strides and box are {shape}")
        self._put_address(label, kind, at, value.base, None, value._span)
        self.fixed[at + 8 : at + kind["size"]] = value._encoded(self._index)

    def _put_address(
        self, label: str, kind: Type, at: int, value: Any, to: Type | None, span: int = 0
    ) -> None:
        """`to` is None for the base of a tensor map, which reaches over `span` bytes."""
        if value is LATE:
            self.late.append((at, "Q"))
            return
        if not isinstance(value, torch.Tensor):
            raise self._refuse(label, kind, f"takes a tensor or None, not a {type(value).__name__}")
        if fault := self._fault(value, to, span):
            raise self._refuse(label, kind, fault)
        if to and not to.get("const"):
            self.written.append(value)
        struct.pack_into("<Q", self.fixed, at, value.data_ptr())

    def _fault(self, tensor: torch.Tensor, to: Type | None, span: int) -> str | None:
        if not is_on(tensor, self._index):
            return f"must be on cuda:{self._index}, and is on {tensor.device}. Move it with .to()"
        if to and (dtypes := dtypes_of(to)) and tensor.dtype not in dtypes:
            return f"must be {dtypes[0]}, and is {tensor.dtype}. Convert it with .to()"
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or tensor.layout != torch.strided or tensor.is_nested:
            return "must be a plain dense tensor, with memory of its own"
        if tensor.is_neg() or tensor.is_conj():
            return "is a lazily negated or conjugated view. Pass its clone()"
        if to and not self._strided and not tensor.is_contiguous():
            return (
                f"has the strides {tensor.stride()}. Pass its contiguous(); or, if the kernel "
                "heeds strides, launch it by configure(..., strided=True)"
            )
        if tensor.numel() and not span:
            reach = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            span = (reach + 1) * tensor.itemsize
        held = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
        if span and span > held:
            return f"reaches over {span} bytes, and its storage holds {max(held, 0)} from there"
        if tensor.data_ptr() % (step := alignment_of(to) if to else 16):
            return f"must start at a multiple of {step} bytes. Pass its clone()"
        return None
