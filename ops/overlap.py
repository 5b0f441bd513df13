"""Whether a tensor that an op writes may have an element in common with another argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opbuild import _torch


def any_overlap(
    written: list[Tensor], read: list[Tensor], test: Callable[[Tensor, Tensor], bool]
) -> bool:
    for index, tensor in enumerate(written):
        for other in written[:index] + read:
            if test(tensor, other):
                return True
    return False


def in_memory(a: Tensor, b: Tensor) -> bool:
    """False for tensors that lie apart, and for disjoint slices such as the q and k of a qkv."""
    return _at_distance(a, b, b.data_ptr() - a.data_ptr())


def in_trace(a: Tensor, b: Tensor) -> bool:
    """The same for tensors that have no address."""
    return _torch.is_alias_of(a, b) and _at_distance(
        a, b, b.storage_offset() * b.itemsize - a.storage_offset() * a.itemsize
    )


def _at_distance(a: Tensor, b: Tensor, distance: Any) -> bool:
    if a.is_contiguous() and b.is_contiguous():
        return bool(-b.numel() * b.itemsize < distance < a.numel() * a.itemsize)
    steps_a, steps_b = _steps(a), _steps(b)
    if not -_extent(b, steps_b) < distance < _extent(a, steps_a):
        return False
    # Seen modulo a stride, the dimensions that step by its multiples vanish.
    for period in [step for _, step in steps_a + steps_b if step != 0]:
        rest_a, rest_b = ([s for s in steps if s[1] % period != 0] for steps in (steps_a, steps_b))
        if _extent(a, rest_a) <= distance % period <= period - _extent(b, rest_b):
            return False
    return True


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """(size, stride in bytes) of each dimension that has more than one element."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [(size, stride * tensor.itemsize) for size, stride in pairs if size > 1]


def _extent(tensor: Tensor, steps: list[tuple[int, int]]) -> int:
    return tensor.itemsize + sum((size - 1) * step for size, step in steps)
