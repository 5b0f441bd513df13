"""Splits arguments and results into their tensors and a hashable outline of all the rest."""

from __future__ import annotations

import dataclasses
import enum
import numbers
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

Outline = tuple[Any, ...]

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
CONSTANTS = frozenset(
    {type(None), type(...), bool, int, str, bytes, range}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)
_TENSOR, _CONSTANT, _SEQUENCE, _NAMED, _DICT, _SLICE, _RECORD = range(7)
# Classes that are not dataclasses, yet whose instances are nothing but their attributes.
_PLAIN_DATA = frozenset({"diffusers.models.autoencoders.vae.DiagonalGaussianDistribution"})


class NotCapturableError(Exception):
    """A call has to run eagerly. The message completes "... runs eagerly because"."""


def flatten(value: object, role: str) -> tuple[Outline, list[torch.Tensor]]:
    """Return an outline and the distinct tensors. `role` names the value in a refusal."""
    tensors: dict[int, tuple[int, torch.Tensor]] = {}
    try:
        outline = _outline(value, tensors)
    except NotCapturableError as error:
        raise NotCapturableError(f"its {role} include {error}") from None
    except RecursionError:
        raise NotCapturableError(f"its {role} contain themselves") from None
    return outline, [tensor for _, tensor in tensors.values()]


def _outline(value: Any, tensors: dict[int, tuple[int, torch.Tensor]]) -> Outline:
    kind = type(value)
    if kind in PLAIN_TENSORS:
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            raise NotCapturableError("a sparse, nested or quantised tensor")
        index = tensors.setdefault(id(value), (len(tensors), value))[0]
        return _TENSOR, index, value.shape, value.stride(), value.dtype, value.device
    if kind in CONSTANTS:
        return _CONSTANT, kind, value
    if kind is tuple or kind is list:
        return _SEQUENCE, kind, tuple([_outline(item, tensors) for item in value])
    if kind is dict or kind is OrderedDict:
        return _DICT, kind, tuple(value), tuple([_outline(v, tensors) for v in value.values()])
    if isinstance(value, numbers.Number | enum.Enum):
        # The text tells 0.0 from -0.0, which compare equal.
        return _CONSTANT, kind, value, repr(value)
    if kind is slice:
        return _SLICE, kind, _outline((value.start, value.stop, value.step), tensors)
    if isinstance(value, tuple) and (hasattr(kind, "_make") or hasattr(kind, "n_fields")):
        return _NAMED, kind, _outline(tuple(value), tensors)
    name = f"{kind.__module__}.{kind.__qualname__}"
    if (dataclasses.is_dataclass(kind) or name in _PLAIN_DATA) and hasattr(value, "__dict__"):
        # The output classes of diffusers and transformers are dataclasses and dicts at once.
        fields, items = vars(value), value if isinstance(value, dict) else {}
        if all(key in fields and fields[key] is item for key, item in items.items()):
            return _RECORD, kind, _outline(fields, tensors), tuple(items)
    raise NotCapturableError(f"a {name}, whose contents cannot be followed")


def rebuild(outline: Outline, tensors: Sequence[torch.Tensor]) -> Any:
    """Return a new value of this outline, around other tensors."""
    tag, kind = outline[:2]
    if tag == _TENSOR:
        return tensors[kind]
    if tag == _CONSTANT:
        return outline[2]
    if tag == _SEQUENCE:
        return kind([rebuild(item, tensors) for item in outline[2]])
    if tag == _DICT:
        return kind(zip(outline[2], [rebuild(item, tensors) for item in outline[3]], strict=True))
    contents = rebuild(outline[2], tensors)
    if tag == _SLICE:
        return slice(*contents)
    if tag == _NAMED:
        return kind._make(contents) if hasattr(kind, "_make") else kind(contents)
    record = kind.__new__(kind)
    vars(record).update(contents)
    base: Any = OrderedDict if isinstance(record, OrderedDict) else dict
    for key in outline[3]:
        base.__setitem__(record, key, contents[key])
    return record
