"""The meaning of attention, in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.ops.attention.dropout import random_bits
from opbuild.ops.attention.protocol import (
    NO_EXTRAS,
    Backward,
    BackwardTensors,
    Extras,
    Kernel,
    Problem,
)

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
    scores = _masked(scores, mask)
    if causal:
        seen = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril(first_query)
        scores = _masked(scores, seen)
    return (_softmax(scores) @ v.to(wide)).to(q.dtype)


def default_scale(head_dim: int) -> float:
    """`1 / sqrt(head_dim)`."""
    return 1.0 / math.sqrt(max(head_dim, 1))


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    return scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def _softmax(scores: Tensor) -> Tensor:
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0.0)


class ReferenceKernels:
    """The reference as a back end for any device: it takes the queries a slice at a time."""

    def plan(self, problem: Problem) -> Kernel:
        return Kernel("reference", partial(_forward, problem))

    plan_forward = plan

    def plan_backward(self, backward: Backward) -> Kernel:
        """It holds whole rows, so it does without lse and can follow a forward that gave none."""
        return Kernel("reference", partial(_backward, backward.problem))


class _Slice(NamedTuple):
    """Some queries, and the keys that their band reaches."""

    rows: tuple[slice, slice, slice]
    keys: tuple[slice, slice, slice]
    weights: Tensor
    kept: Tensor | None
    """Dropout's factor for each weight."""
    slope: Tensor | float
    """The derivative of a score by `q . k`."""
    lse: Tensor | None


def _sequences(p: Problem, extras: Extras) -> Iterator[tuple[int, range, range]]:
    """The number, queries and keys of each packed sequence, or of the whole batch at once."""
    if extras.cu_seqlens_q is None or extras.cu_seqlens_k is None:
        yield 0, range(p.q_len), range(p.kv_len)
        return
    spans = (pairwise(cu.tolist()) for cu in (extras.cu_seqlens_q, extras.cu_seqlens_k))
    for number, (queries, keys) in enumerate(zip(*spans, strict=True)):
        yield number, range(*queries), range(*keys)


def _slices(
    p: Problem, q: Tensor, k: Tensor, mask: Tensor | None, extras: Extras, lse: bool
) -> Iterator[_Slice]:
    left, right = p.band
    heads = q.size(0) * p.heads
    count = max(1, _SCORES_AT_ONCE // max(1, heads * p.kv_len))
    arange = partial(torch.arange, device=q.device)
    for number, queries, keys in _sequences(p, extras):
        shift = len(keys) - len(queries) if p.lower_right else 0
        for first in range(0, len(queries), count):
            last = min(first + count, len(queries))
            start = min(max(0, first + shift - left), len(keys))
            stop = min(max(start, last + shift + right), len(keys))
            rows = slice(None), slice(None), slice(queries.start + first, queries.start + last)
            seen = slice(None), slice(None), slice(keys.start + start, keys.start + stop)
            scores, slope = _capped(q[rows].float() @ k[seen].mT * p.scale, p.softcap)
            scores = _masked(scores, None if mask is None else mask[(*rows, seen[2])])
            if p.causal or p.window:
                ahead = arange(start, stop) - arange(first + shift, last + shift)[:, None]
                scores = _masked(scores, (-left <= ahead) & (ahead <= right))
            if extras.sinks is not None:
                sinks = extras.sinks[:, None, None].expand(*scores.shape[:3], 1)
                scores = torch.cat([scores, sinks], -1)
            kept = None
            if extras.seed is not None:
                head = number * p.heads + arange(heads).view(-1, p.heads, 1, 1)
                bits = random_bits(
                    extras.seed, head, arange(first, last)[:, None], arange(start, stop)
                )
                kept = (bits >= p.dropout_threshold).float() * p.dropout_scale
            weights = _softmax(scores)[..., : stop - start]
            total = scores.logsumexp(-1) if lse else None
            yield _Slice(rows, seen, weights, kept, slope * p.scale, total)


def _capped(scores: Tensor, softcap: float | None) -> tuple[Tensor, Tensor | float]:
    if softcap is None:
        return scores, 1.0
    tanh = (scores / softcap).tanh()
    return tanh * softcap, 1 - tanh * tanh


def _for_each_head(p: Problem, x: Tensor) -> Tensor:
    group = p.heads // p.kv_heads
    return x.float() if group == 1 else x.float().repeat_interleave(group, dim=1)


def _forward(
    p: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    extras: Extras = NO_EXTRAS,
) -> None:
    with _torch.without_autocast():  # It would round the scores to 16 bits.
        k, v = _for_each_head(p, k), _for_each_head(p, v)
        for part in _slices(p, q, k, mask, extras, lse=p.lse):
            weights = part.weights if part.kept is None else part.weights * part.kept
            out[part.rows] = weights @ v[part.keys]
            if extras.lse is not None and part.lse is not None:
                extras.lse[part.rows] = part.lse


def _backward(p: Problem, t: BackwardTensors) -> None:
    with _torch.without_autocast():
        k, v = _for_each_head(p, t.k), _for_each_head(p, t.v)
        dk, dv = k.new_zeros(k.shape), v.new_zeros(v.shape)
        for rows, keys, weights, kept, slope, _ in _slices(p, t.q, k, t.mask, t.extras, lse=False):
            d_out = t.d_out[rows].float()
            dv[keys] += (weights if kept is None else weights * kept).mT @ d_out
            d_weights = d_out @ v[keys].mT if kept is None else d_out @ v[keys].mT * kept
            delta = (weights * d_weights).sum(-1)
            if t.d_lse is not None:
                delta -= t.d_lse[rows]
            if t.delta is not None:
                t.delta[rows] = delta
            d_scores = weights * (d_weights - delta[..., None])
            if t.d_mask is not None:
                _add_to_broadcast(t.d_mask[(*rows, keys[2])], d_scores)
            d_scores *= slope
            t.dq[rows] = d_scores @ k[keys]
            dk[keys] += d_scores.mT @ t.q[rows].float()
        t.dk.copy_(dk.unflatten(1, (p.kv_heads, -1)).sum(2))
        t.dv.copy_(dv.unflatten(1, (p.kv_heads, -1)).sum(2))


def _add_to_broadcast(total: Tensor, terms: Tensor) -> None:
    own = total[tuple(slice(None) if stride else slice(1) for stride in total.stride())]
    own += terms.sum_to_size(own.shape)
