"""Launches a compiled Triton kernel from its cubin and the facts recorded beside it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opbuild.cuda.cubin import load_function
from opbuild.cuda.geometry import geometry_of
from opbuild.cuda.launch import Frame
from opbuild.errors import InputError, UnsupportedError

# Each parameter has a slot of 8 bytes.
_SCALARS = {
    "i1": "?7x", "u1": "?7x", "i8": "b7x", "u8": "B7x", "i16": "h6x", "u16": "H6x",
    "i32": "i4x", "u32": "I4x", "i64": "q", "u64": "Q", "fp32": "f4x", "fp64": "d",
}  # fmt: skip
_POINTEES = {
    "i1": torch.bool, "u1": torch.bool, "i8": torch.int8, "u8": torch.uint8, "i16": torch.int16,
    "u16": torch.uint16, "i32": torch.int32, "u32": torch.uint32, "i64": torch.int64,
    "u64": torch.uint64, "fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32,
    "fp64": torch.float64, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2,
}  # fmt: skip


class CompiledKernel:
    """One variant of a Triton kernel, compiled for one GPU architecture."""

    def __init__(self, cubin: bytes, facts: Mapping[str, Any]) -> None:
        self.name: str = facts["symbol"]
        self.shared_memory: int = facts["shared"]
        self._cubin, self._threads, self._constants = cubin, facts["threads"], facts["constants"]
        self._dependent: bool = facts.get("dependent", False)
        parameters = facts["parameters"]
        pointers = [p for p in parameters if p[1].startswith("*")]
        self._scalars = [p for p in parameters if not p[1].startswith("*")]
        for name, kind, _ in parameters:
            if kind[1:] not in _POINTEES if kind.startswith("*") else kind not in _SCALARS:
                raise UnsupportedError(
                    f"{self.name}: a parameter cannot have the type {kind!r}, as {name} does. "
                    f"Declare it as a pointer or as one of {', '.join(_SCALARS)}."
                )
        self._pointers = [(name, _POINTEES[kind[1:]], step) for name, kind, step in pointers]
        self._scalar_names = [name for name, _, _ in self._scalars]
        self._promises = [(name, step) for name, _, step in self._scalars if step > 1]
        # Triton's own trailing parameters get the last slots, which stay null.
        self._frame = Frame([8] * (len(parameters) + facts["hidden"]))
        slots = "".join(_SCALARS.get(kind, "8x") for _, kind, _ in parameters)
        self._scalar_layout = struct.Struct(f"<{slots}{8 * facts['hidden']}x")
        self._late = [(8 * i, "Q") for i, p in enumerate(parameters) if p in pointers]

    def prepare(self, device: torch.device, grid: Sequence[int], /, **scalars: float) -> Launch:
        """Fix all of a launch but its tensors. Keep the result: calling it is the cheap part."""
        index = device.index if device.index is not None else torch.cuda.current_device()
        geometry = geometry_of(
            self.name, grid, self._threads, self.shared_memory, dependent=self._dependent
        )
        packed = self._pack(scalars)
        function = load_function(self._cubin, self.name, index)
        launch = self._frame.launcher(self.name, function, geometry, packed, self._late)
        return Launch(self.name, self._pointers, index, launch)

    def _pack(self, scalars: Mapping[str, float]) -> bytes:
        if len(scalars) != len(self._scalar_names):
            for name in scalars.keys() - self._scalar_names:
                if name not in self._constants:
                    raise InputError(f"{self.name} has no scalar {name}: see its signature.")
                if scalars[name] != self._constants[name]:
                    raise InputError(
                        f"{self.name} was compiled for {name}={self._constants[name]}, not "
                        f"{scalars[name]}. Use another variant."
                    )
        try:
            packed = self._scalar_layout.pack(*[scalars[name] for name in self._scalar_names])
        except KeyError as error:
            raise InputError(f"{self.name} needs a value for {error}.") from None
        except (struct.error, OverflowError) as error:
            given = ", ".join(
                f"{name}: {kind} = {scalars[name]!r}" for name, kind, _ in self._scalars
            )
            raise InputError(
                f"{self.name}: a scalar does not fit its type ({error}). They are {given}."
            ) from None
        for name, step in self._promises:
            if scalars[name] % step:
                raise InputError(
                    f"{self.name} was compiled for {name} a multiple of {step}, and it is "
                    f"{scalars[name]}. Use a variant that does not declare that."
                )
        return packed


class Launch:
    """A kernel with its grid and scalars. Call it with its tensors, in the order of its parameters.

    It runs on torch's current stream. None is a null pointer. `unchecked` takes addresses instead,
    for a caller that has already made sure of device, dtype and alignment.
    """

    __slots__ = ("_index", "_name", "_pointers", "unchecked")

    def __init__(
        self,
        name: str,
        pointers: Sequence[tuple[str, torch.dtype, int]],
        index: int,
        unchecked: Callable[..., None],
    ) -> None:
        self._name, self._pointers, self._index = name, pointers, index
        self.unchecked = unchecked

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        if len(tensors) != len(self._pointers):
            names = ", ".join(name for name, _, _ in self._pointers)
            raise InputError(f"{self._name} takes the tensors {names}, and got {len(tensors)}.")
        addresses = []
        for tensor, (name, dtype, step) in zip(tensors, self._pointers, strict=True):
            if tensor is None:
                addresses.append(0)
                continue
            if not isinstance(tensor, torch.Tensor):
                raise InputError(f"{self._name}: {name} must be a tensor, not {type(tensor)}.")
            if tensor.dtype != dtype or not tensor.is_cuda or tensor.get_device() != self._index:
                raise InputError(
                    f"{self._name}: {name} must be {dtype} on cuda:{self._index}, and it is "
                    f"{tensor.dtype} on {tensor.device}. Convert it with .to()."
                )
            address = tensor.data_ptr()
            if address % step or not (address or tensor.numel() == 0):
                raise InputError(
                    f"{self._name}: {name} must have memory that starts at a multiple of {step} "
                    f"bytes, and its address is {address:#x}. Pass a real tensor, or a clone()."
                )
            addresses.append(address)
        self.unchecked(*addresses)
