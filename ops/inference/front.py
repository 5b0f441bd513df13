"""The front of the inference op. GEMMs go to torch, and the rest to the kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opbuild.ops.inference import checks
from opbuild.ops.inference.reference import ReferenceKernels
from opbuild.ops.library import Op, define, needs_dispatcher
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

    def dequantize(self, weight: Tensor, absmax: Tensor) -> Tensor:
        """`weight * absmax / 127` in `absmax`'s dtype, for int8 `[in, out]` and `[out]`."""
        checks.check_quantized(weight, absmax)
        if needs_dispatcher(weight, absmax):
            out: Tensor = _dequantize(weight, absmax, self.backend)
            return out
        return self._dequantize(weight, absmax)

    def split_heads(
        self, query: Tensor, key: Tensor, value: Tensor, heads: int, pad_to: int = 0
    ) -> Triple:
        """Three `[B, S, heads * D]` as contiguous `[B, heads, S, max(D, pad_to)]`, zero-padded."""
        checks.check_split(query, key, value, heads, pad_to)
        if needs_dispatcher(query, key, value):
            out: Triple = _split_heads(query, key, value, heads, pad_to, self.backend)
            return out
        return self._split_heads(query, key, value, heads, pad_to)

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
        query = qkv.new_empty((batch, heads, tokens, cache.head_size))
        rotary = (positions, rotary_dim, bool(interleaved), float(theta))
        traced = needs_dispatcher(qkv, positions)

        def write(block: Tensor, row: int, counter: Tensor | None) -> None:
            if traced:
                _rotate_append(split.detach(), query, block, row, counter, *rotary, self.backend)
            else:
                self._rotate_append(split, query, block, row, counter, *rotary)

        shape = (batch, cache.heads, tokens, cache.head_size)
        keys, values = cache._write(layer, shape, qkv, end, write)
        if qkv.requires_grad and torch.is_grad_enabled():
            return _cached_attention(query, qkv), keys, values
        return query, keys, values

    def _dequantize(self, weight: Tensor, absmax: Tensor) -> Tensor:
        out = absmax.new_empty(weight.shape)
        self.kernels.dequantize(dense_rows(weight), absmax.contiguous(), out)
        return out

    def _split_heads(self, q: Tensor, k: Tensor, v: Tensor, heads: int, pad_to: int) -> Triple:
        out = _empty_heads(q, k, v, heads, pad_to)
        q, k, v = (
            dense_rows(x).unflatten(2, (heads, x.size(2) // heads)).transpose(1, 2)
            for x in (q, k, v)
        )
        self.kernels.split_heads(q, k, v, *out)
        return out

    def _rotate_append(
        self, qkv: Tensor, query: Tensor, block: Tensor, end: int, *rest: Any
    ) -> None:
        counter, positions, *rotary = rest
        check_counter(counter, qkv.size(2), block)
        blocks.protect(block)
        places = end, apart(counter, block), apart(positions, block)
        self.kernels.rotate_append(apart(dense_rows(qkv), block), query, block, *places, *rotary)


def _empty_heads(q: Tensor, k: Tensor, v: Tensor, heads: int, pad_to: int) -> Triple:
    def empty(x: Tensor) -> Tensor:
        return x.new_empty((x.size(0), heads, x.size(1), max(x.size(2) // heads, pad_to)))

    return empty(q), empty(k), empty(v)


_dequantize = define(
    "dequantize(Tensor weight, Tensor absmax, str backend) -> Tensor",
    lambda weight, absmax, backend: Inference.of(backend)._dequantize(weight, absmax),
    lambda weight, absmax, backend: absmax.new_empty(weight.shape),
)
_split_heads = define(
    "split_heads(Tensor q, Tensor k, Tensor v, int heads, int pad_to, str backend)"
    " -> (Tensor, Tensor, Tensor)",
    lambda *arguments: Inference.of(arguments[-1])._split_heads(*arguments[:-1]),
    lambda *arguments: _empty_heads(*arguments[:-1]),
)
_rotate_append = define(
    "rotate_append(Tensor qkv, Tensor(a!) query, Tensor(b!) block, SymInt end, Tensor? counter,"
    " Tensor? positions, int rotary_dim, bool interleaved, float theta, str backend) -> ()",
    lambda *arguments: Inference.of(arguments[-1])._rotate_append(*arguments[:-1]),
    lambda *arguments: None,
)
# An op that writes its arguments has no autograd node. This one links the queries to their source,
# so that backward raises instead of leaving the source's gradient out.
_cached_attention = define(
    "cached_attention(Tensor query, Tensor source) -> Tensor",
    lambda query, source: query.clone(),
    lambda query, source: torch.empty_like(query),
)
