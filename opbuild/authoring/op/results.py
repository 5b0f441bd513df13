"""Holding a kernel's results to the shapes, dtypes and layouts of the reference's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.authoring.op.arguments import Arguments, tensors_in


def outline(results: Any) -> Any:
    """What is compared at every call."""
    if isinstance(results, Tensor):
        return results.shape, results.dtype, results.stride()
    return [*map(outline, results)] if isinstance(results, (tuple, list)) else results


def difference(results: Any, wanted: Any, any_size: bool = False) -> str | None:
    """How the results differ from those wanted, as the rest of a sentence about the kernel."""
    if _form(results) != _form(wanted):
        return f"returned {_form(results)}, and the reference returns {_form(wanted)}."
    pairs = list(zip(tensors_in([results]), tensors_in([wanted]), strict=True))
    for index, (have, want) in enumerate(pairs):
        which = f"result {index}" if len(pairs) > 1 else "a result"
        if have.dim() != want.dim() or not (any_size or have.shape == want.shape):
            kind, mine, theirs = "shape", str(list(have.shape)), f"{list(want.shape)}."
        elif have.dtype != want.dtype:
            kind, mine, theirs = "dtype", str(have.dtype), f"{want.dtype}."
        elif not any_size and _strides(have) != _strides(want):
            kind, mine = "layout", f"strides {have.stride()}"
            advice = "Allocate it so" if want.is_contiguous() else "Add .contiguous() to the body"
            theirs = f"strides {want.stride()}. {advice}."
        else:
            continue
        return f"gave {which} the wrong {kind}: it has {mine}, and the reference's has {theirs}"
    return None


def misplacement(results: Any, arguments: Arguments, device: torch.device) -> str | None:
    """Whether a result lies where a traced graph would not expect it."""
    taken = tensors_in(arguments)
    for result in tensors_in([results]):
        if result.device.type != device.type or device.index not in (None, result.device.index):
            return f"returned a tensor on {result.device}, and the call is on {device}."
        if any(_torch.is_alias_of(result, other) for other in taken):
            return "returned memory of an argument or of another result. Return new tensors."
        taken.append(result)
    return None


def _form(results: Any) -> str:
    if isinstance(results, tuple | list):
        return f"({', '.join(map(_form, results))})"
    if isinstance(results, Tensor):
        return "a tensor"
    return "None" if results is None else f"a value of type {type(results).__name__}"


def _strides(tensor: Tensor) -> list[int]:
    """Those that matter."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1] if tensor.numel() else []
