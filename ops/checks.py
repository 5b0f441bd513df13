"""The refusals that several ops share."""

from __future__ import annotations

import torch
from torch import Tensor

from opbuild.errors import InputError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def check_dense(name: str, value: object, advice: str = "Make it dense.") -> None:
    """Refuse anything but a strided tensor."""
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(value).__name__}.")
    if value.layout != torch.strided or value.is_nested:
        raise InputError(f"{name} must be a dense tensor, and it is sparse or nested. {advice}")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but an integer from `least` up."""
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool) or value < least:
        wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise InputError(f"{name} must be {wanted}, and it is {value!r}.")


def require_positive(**values: object) -> None:
    for name, value in values.items():
        check_count(name, value)


def shown(x: Tensor) -> str:
    return f"{list(x.shape)} {x.dtype} on {x.device}"
