"""The front of the inference op. GEMMs go to torch, and the rest to the kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opbuild.ops.inference import checks
from opbuild.ops.inference.reference import ReferenceKernels
from opbuild.ops.library import Op, define, operator
from opbuild.ops.workspace import blocks
from opbuild.ops.workspace.checks import check_counter
from opbuild.ops.workspace.front import apart, dense_rows

if TYPE_CHECKING:
    from opbuild.ops.workspace import KVCache

Triple = tuple[Tensor, Tensor, Tensor]


class Inference(Op[ReferenceKernels]):
    """What an `InferenceBuilder` loads. Activations are float32, float16 or bfloat16."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, absmax: Tensor | None = None
    ) -> Tensor:
        """`x @ weight + bias`, for an `[in, out]` weight; an int8 one comes with its `absmax`."""
        checks.check_linear(x, weight, bias, absmax)
        if absmax is not None:
            weight = self.dequantize(weight, absmax)
        return torch.nn.functional.linear(x, weight.t(), bias)

    @operator(
        "dequantize",
        check=checks.dequantize,
        fake=lambda call: call.absmax.new_empty(call.weight.shape),
        has_kernel=False,
    )
    def dequantize(self, weight: Tensor, absmax: Tensor) -> Tensor:
        """`weight * absmax / 127` in `absmax`'s dtype, for int8 `[in, out]` and `[out]`."""
        out = absmax.new_empty(*weight.shape)
        self.kernels.dequantize(dense_rows(weight), absmax.contiguous(), out)
        return out

    @operator(
        "split_heads",
        check=checks.split_heads,
        fake=lambda call: _heads_for(**call._asdict()),
        has_kernel=False,
    )
    def split_heads(
        self, query: Tensor, key: Tensor, value: Tensor, heads: int, pad_to: int = 0
    ) -> Triple:
        """Three `[B, S, heads * D]` as contiguous `[B, heads, S, max(D, pad_to)]`, zero-padded."""
        out = _heads_for(query, key, value, heads, pad_to)
        q, k, v = (
            dense_rows(x).view(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)
            for x in (query, key, value)
        )
        self.kernels.split_heads(q, k, v, *out)
        return out

    def rotate_append(
        self,
        qkv: Tensor,
        cache: KVCache,
        layer: int,
        *,
        end: int | Tensor | None = None,
        rotary_dim: int = 0,
        interleaved: bool = False,
        theta: float = 10000.0,
        positions: Tensor | None = None,
    ) -> Triple:
        """Split a fused projection, rotate queries and keys, and append to a cache, in one pass.

        `qkv` is `[B, S, (H + 2 * cache.heads) * cache.head_size]`: queries, keys, then values.
        The first `rotary_dim` features of a head turn in pairs: (i, i + rotary_dim / 2), or
        (2i, 2i + 1) if `interleaved`. `positions` broadcasts to `[B, S]`; by default a token's
        position is its row in the cache. `end` is as in `KVCache.append`.

        Returns the `[B, H, S, D]` queries and the cache's views. If a replayed graph's `end` is
        out of range, the cache is left alone and the queries are NaN.
        """
        heads = checks.check_fused(qkv, cache.heads, cache.head_size, rotary_dim, theta)
        batch, tokens, _ = qkv.shape
        if positions is not None:
            positions = checks.checked_positions(positions, qkv)
        split = qkv.view(batch, tokens, heads + 2 * cache.heads, cache.head_size).transpose(1, 2)
        query = qkv.new_empty(batch, heads, tokens, cache.head_size)
        rotary = (positions, rotary_dim, bool(interleaved), float(theta))
        if qkv.requires_grad:
            split = split.detach()

        def write(block: Tensor, row: int, counter: Tensor | None) -> None:
            self._rotate_append(split, query, block, row, counter, *rotary)

        shape = (batch, cache.heads, tokens, cache.head_size)
        keys, values = cache._write(layer, shape, qkv, end, write)
        if qkv.requires_grad and torch.is_grad_enabled():
            return _cached_attention(query, qkv), keys, values
        return query, keys, values

    @operator(
        "rotate_append", fake=lambda call: None, mutates_args=("query", "block"), has_kernel=False
    )
    def _rotate_append(
        self,
        qkv: Tensor,
        query: Tensor,
        block: Tensor,
        end: int,
        counter: Tensor | None,
        positions: Tensor | None,
        rotary_dim: int,
        interleaved: bool,
        theta: float,
    ) -> None:
        check_counter(counter, qkv.shape[2], block)
        blocks.protect(block)
        places = end, apart(counter, block), apart(positions, block)
        rotary = rotary_dim, interleaved, theta
        self.kernels.rotate_append(apart(dense_rows(qkv), block), query, block, *places, *rotary)


def _heads_for(query: Tensor, key: Tensor, value: Tensor, heads: int, pad_to: int) -> Triple:
    def empty(x: Tensor) -> Tensor:
        batch, tokens, features = x.shape
        return x.new_empty(batch, heads, tokens, max(features // heads, pad_to))

    return empty(query), empty(key), empty(value)


# An op that writes its arguments has no autograd node. This one links the queries to their source,
# so that backward raises instead of leaving the source's gradient out.
_cached_attention = define(
    "cached_attention(Tensor query, Tensor source) -> Tensor",
    lambda query, source: query.clone(),
    lambda query, source: torch.empty_like(query),
)
