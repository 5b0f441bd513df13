"""Masks and biases in the shapes that callers have, as the attention op takes them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from opbuild.errors import InputError
from opbuild.models.inference.parallel import rank_in


def over_scores(
    name: str, mask: Tensor, queries: Tensor, mp_size: int, group: ProcessGroup | None
) -> Tensor:
    """A mask as a view of `[B or 1, H or 1, Sq or 1, keys]`, for `[B, H, Sq, D]` queries.

    It may be `[B, keys]`, `[B or B * H, Sq or 1, keys]` or 4-D; where it has the heads of all
    ranks, this rank's are chosen. Floats are added to the scores; otherwise non-zero attends.
    """
    batch, heads, tokens, _ = queries.shape
    if not isinstance(mask, Tensor):
        raise InputError(f"{name} must be a tensor or None, not {type(mask).__name__}.")
    if mask.device != queries.device:
        raise InputError(
            f"{name} is on {mask.device}, and the input is on {queries.device}. Move it with .to()."
        )
    given = mask.shape
    if mask.dim() == 2:
        mask = mask[:, None, None]
    elif mask.dim() == 3:
        by_head = batch > 0 and given[0] in (batch * heads, batch * heads * mp_size)
        mask = mask.unflatten(0, (batch, given[0] // batch)) if by_head else mask[:, None]
    if (
        mask.dim() != 4
        or mask.size(0) not in (1, batch)
        or mask.size(1) not in (1, heads, heads * mp_size)
        or mask.size(2) not in (1, tokens)
    ):
        raise InputError(
            f"{name} is {list(given)}. With batch {batch}, {heads} heads and {tokens} queries it "
            "must be [batch, keys], [batch or batch * heads, queries or 1, keys] or "
            "[batch, heads or 1, queries or 1, keys]."
        )
    if mask.size(1) > heads:
        mask = mask.narrow(1, rank_in(group, mp_size) * heads, heads)
    if not mask.is_floating_point():
        return mask.bool()
    return mask if mask.dtype == queries.dtype else mask.float()


def combined(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """One mask that hides what either hides, and adds what both add."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        first, second = second, first
    if first.dtype == torch.bool:
        return first & second
    if second.dtype == torch.bool:
        return torch.where(second, first, -torch.inf)
    return first.float() + second
