"""Symmetric int8 weights, with one range for each output channel."""

from __future__ import annotations

import torch
from torch import Tensor

from opbuild.errors import InputError

LEVELS = 127


def quantize(name: str, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """An `[in, out]` weight as int8 and `absmax`, such that it is about `int8 * absmax / 127`.

    The range is stored, not the step, because a small step is subnormal in float16.
    """
    absmax = weight.abs().amax(dim=0).to(dtype)
    if not weight.is_meta and not absmax.isfinite().all():
        raise InputError(
            f"{name} holds a value that is not finite in {dtype}, so it cannot be quantised."
        )
    fractions = weight.float() / absmax.float().masked_fill(absmax == 0, 1)
    return (fractions * LEVELS).round().clamp(-LEVELS, LEVELS).to(torch.int8), absmax
