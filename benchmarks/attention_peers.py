"""One call of attention as each library spells it, and its exact result.

Each function takes `Inputs` and gives a call with no arguments. That returns the result, and then
the gradients if the shape has a backward, all as [B, H, S, D].
"""

import math
import warnings
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


class Inputs(NamedTuple):
    """Packed sequences are one batch entry."""

    shape: Any
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None
    d_out: torch.Tensor


def make_inputs(shape, dtype=torch.float16, device="cuda"):
    """[B, S, H, D] in memory, as a model's projections leave them."""
    dtype = DTYPES.get(shape.dtype, dtype)
    torch.manual_seed(0)

    def tensor(length, heads, transposed=shape.transposed):
        rows = (1, sum(shape.lengths)) if shape.lengths else (shape.batch, length)
        x = torch.randn(*rows, heads, shape.head_dim, dtype=dtype, device=device).transpose(1, 2)
        return x.mT.contiguous().mT if transposed else x

    keys, mask = torch.arange(shape.kv_len, device=device), None
    if isinstance(shape.mask, range):
        seen = (keys < shape.mask.start) | (keys >= shape.mask.stop)
        mask = seen.repeat(shape.batch, 1, 1, 1)
    elif shape.mask == "padding":
        lengths = torch.randint(shape.kv_len // 2, shape.kv_len + 1, (shape.batch, 1, 1, 1))
        mask = keys < lengths.to(device)
    elif shape.mask == "full":
        mask = torch.rand(shape.batch, 1, shape.q_len, shape.kv_len, device=device) > 0.2
    elif shape.mask == "bias":
        mask = torch.randn(1, shape.heads, shape.q_len, shape.kv_len, dtype=dtype, device=device)
    k, v = (tensor(shape.kv_len, shape.kv_heads or shape.heads) for _ in range(2))
    q = tensor(shape.q_len, shape.heads).mul_(shape.spread)
    return Inputs(shape, q, k, v, mask, tensor(shape.q_len, shape.heads, transposed=False))


def _step(x, attend, arrange=lambda t: t, restore=lambda t: t):
    q, k, v, d_out = map(arrange, (x.q, x.k, x.v, x.d_out))

    def forward():
        return [restore(attend(q, k, v))]

    def both():
        # New leaves, since autograd ties one to the stream on which it was first used.
        leaves = [t.detach().requires_grad_() for t in (q, k, v)]
        out = attend(*leaves)
        return [restore(t) for t in (out.detach(), *torch.autograd.grad(out, leaves, d_out))]

    return both if x.shape.backward else forward


def _as_rows(t):
    return t[0].transpose(0, 1)


def _as_batch(t):
    return t.transpose(0, 1)[None]


def _bounds(x):
    return torch.tensor([0, *accumulate(x.shape.lengths)], dtype=torch.int32, device=x.q.device)


def window_of(shape):
    return (shape.window - 1, 0) if shape.window else None


def ours(x, op):
    s, options = x.shape, {"causal": x.shape.causal, "window": window_of(x.shape)}
    if not s.lengths:
        return _step(x, lambda *qkv: op.attention(*qkv, x.mask, **options))
    bounds = (_bounds(x),) * 2 + (s.q_len, s.kv_len)
    return _step(x, lambda *qkv: op.attention_varlen(*qkv, *bounds, **options), _as_rows, _as_batch)


def flash_attention_4(x):
    """None for a call that it has no argument for."""
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    s = x.shape
    if x.mask is not None or x.q.dtype == torch.float32 or s.head_dim > 256:
        return None
    options = {"causal": s.causal, "window_size": window_of(s) or (None, None)}
    if not s.lengths:

        def swap(t):
            return t.transpose(1, 2)

        return _step(x, lambda *qkv: flash_attn_func(*qkv, **options)[0], swap, swap)
    bounds = _bounds(x)
    options |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    options |= {"max_seqlen_q": s.q_len, "max_seqlen_k": s.kv_len}
    return _step(x, lambda *qkv: flash_attn_varlen_func(*qkv, **options)[0], _as_rows, _as_batch)


def sdpa(q, k, v, mask=None, causal=False):
    grouped = q.size(1) != k.size(1)
    return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)


def torchs(x, backend):
    """SDPA takes a window as a mask, and packed sequences as a padded batch."""
    s, mask, causal = x.shape, x.mask, x.shape.causal
    if s.window:
        mask, causal = _band(s, torch.arange(s.q_len, device=x.q.device), s.kv_len), False
    if s.lengths and not causal:
        lengths = torch.tensor(s.lengths, device=x.q.device).view(-1, 1, 1, 1)
        mask = torch.arange(s.kv_len, device=x.q.device) < lengths

    def padded(t):
        return pad_sequence(_as_rows(t).split(s.lengths), batch_first=True).transpose(1, 2)

    def attend(q, k, v):
        with sdpa_kernel(BACKENDS[backend]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return sdpa(q, k, v, mask, causal)

    return _step(x, attend, padded) if s.lengths else _step(x, attend)


def _band(shape, queries, keys):
    behind = queries[:, None] - torch.arange(keys, device=queries.device)
    return (behind >= 0) & (behind < (shape.window or keys))


def sample(shape, results):
    """The part that is compared with float64: the first key head of the first sequence."""
    group = shape.heads // (shape.kv_heads or shape.heads)
    rows = shape.lengths[0] if shape.lengths else None
    heads = (group, group, 1, 1)
    return [t[0, :n, :rows].double() for t, n in zip(results, heads, strict=False)]


def exact(x):
    """`sample` of the results, in float64."""
    s = x.shape
    d_out, q, k, v = sample(s, (x.d_out, x.q, x.k, x.v))
    leaves = [t.requires_grad_(s.backward) for t in (q, k, v)]
    parts = []
    for rows in torch.arange(q.size(1), device=q.device).split(1024):
        scores = q[:, rows] @ k.mT / math.sqrt(s.head_dim)
        if x.mask is not None:
            mask = x.mask.expand(-1, s.heads, s.q_len, -1)[0, : len(q), rows]
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        if s.causal:
            scores = scores.where(_band(s, rows, k.size(1)), -math.inf)
        out = scores.softmax(-1) @ v
        if s.backward:
            out.backward(d_out[:, rows])
        parts.append(out.detach())
    return [torch.cat(parts, 1), *(t.grad for t in leaves if s.backward)]
