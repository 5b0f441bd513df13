"""The meaning of attention, in PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.ops.attention.protocol import Kernel, Problem

__all__ = ["ReferenceKernels", "attention"]

# Scores that the portable kernel holds at once, which keeps its memory linear in the lengths.
_SCORES_AT_ONCE = 1 << 24


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    first_query: int = 0,
) -> Tensor:
    """`softmax(q @ k.mT * scale + mask) @ v` on `[B, H, S, D]`, in float32 or wider.

    `first_query` is the position of q's first row, for `causal` on a slice of the queries.
    """
    wide = torch.promote_types(q.dtype, torch.float32)
    if k.size(1) != q.size(1):
        k, v = (t.repeat_interleave(q.size(1) // t.size(1), dim=1) for t in (k, v))
    scores = q.to(wide) @ k.to(wide).mT * (default_scale(q.size(3)) if scale is None else scale)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        seen = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril(first_query)
        scores = scores.where(seen, -math.inf)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0.0)
    return (weights @ v.to(wide)).to(q.dtype)


def default_scale(head_dim: int) -> float:
    """`1 / sqrt(head_dim)`."""
    return 1.0 / math.sqrt(max(head_dim, 1))


class ReferenceKernels:
    """The reference as a back end for any device: it takes the queries a slice at a time."""

    def plan(self, problem: Problem) -> Kernel:
        rows = max(1, _SCORES_AT_ONCE // (problem.batch * problem.heads * problem.kv_len))
        group = problem.heads // problem.kv_heads

        def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor) -> None:
            k, v = k.float(), v.float()
            if group > 1:
                k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
            # Autocast would round the scores to 16 bits.
            with _torch.without_autocast():
                for first in range(0, problem.q_len, rows):
                    part = (slice(None), slice(None), slice(first, first + rows))
                    visible = None if mask is None else mask[part]
                    out[part] = attention(
                        q[part], k, v, visible, problem.causal, problem.scale, first_query=first
                    )

        return Kernel("reference", run)
