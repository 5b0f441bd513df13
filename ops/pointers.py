"""Tensors as the arguments of a planned launch."""

from __future__ import annotations

from torch import Tensor


def address(tensor: Tensor | None) -> int:
    """A tensor's first element, or the null pointer."""
    return 0 if tensor is None else tensor.data_ptr()
