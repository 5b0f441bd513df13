"""The refusals that several ops share."""

from __future__ import annotations

import torch
from torch import Tensor

from opbuild.errors import InputError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

_PLAIN = (Tensor, torch.nn.Parameter)
_INTEGERS = (int, torch.SymInt)
_STRIDED = torch.strided
_is_compiling = torch.compiler.is_compiling


def check_dense(name: str, value: object, op: str = "", advice: str = "Make it dense.") -> None:
    """Refuse anything but a strided tensor that still has its memory."""
    if not isinstance(value, Tensor):
        raise _refusal(op, f"{name} must be a tensor, not {type(value).__name__}.")
    if value.layout != _STRIDED or value.is_nested:
        raise _refusal(op, f"{name} must be a dense tensor, and it is sparse or nested. {advice}")
    if _is_compiling() or type(value) not in _PLAIN:
        return
    try:
        held = value.untyped_storage().nbytes()
    except NotImplementedError:  # Under vmap or grad, a tensor has no storage of its own.
        return
    # Many of torch's own kernels, such as the copy to channels-last, would crash on such a tensor.
    if held < value.nbytes and held < _extent(value):
        raise _refusal(
            op,
            f"{name} is {shown(value)}, and its storage was freed or shrunk to {held} bytes. If it "
            "is a sharded or offloaded weight, gather or load it first.",
        )


def check_count(name: str, value: object, least: int = 1, op: str = "") -> None:
    """Refuse anything but an integer from `least` up."""
    if not isinstance(value, _INTEGERS) or type(value) is bool or value < least:
        wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise _refusal(op, f"{name} must be {wanted}, and it is {value!r}.")


def require_positive(**values: object) -> None:
    for name, value in values.items():
        check_count(name, value)


def shown(x: Tensor) -> str:
    return f"{list(x.shape)} {x.dtype} on {x.device}"


def _extent(x: Tensor) -> int:
    """The bytes of storage that a tensor with elements reaches to."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (int(x.storage_offset()) + last + 1) * x.itemsize


def _refusal(op: str, message: str) -> InputError:
    return InputError(f"{op}: {message}" if op else message)
