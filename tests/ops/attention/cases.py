"""Seeded calls of attention, and the check of a result against torch in float64."""

import math
import random
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
HEAD_DIMS = (1, 3, 8, 16, 24, 33, 40, 64, 72, 80, 96, 100, 128, 160, 192, 256, 320, 511, 512)
LAYOUTS = ("bshd", "bhsd", "padded", "offset", "stepped", "transposed")
MASKS = (None, "bool", "additive", "float32")


class Call(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None = None
    causal: bool = False
    scale: float | None = None

    def __repr__(self):
        tensors = [
            None if t is None else (tuple(t.shape), t.stride(), t.storage_offset(), t.dtype)
            for t in self[:4]
        ]
        return f"Call({tensors}, causal={self.causal}, scale={self.scale})"


def strided(values, layout):
    """The same values in another layout. All memory round them is NaN, so a stray read shows."""
    b, h, s, d = values.shape

    def poison(*size):
        return values.new_full(size, math.nan)

    view = {
        "bhsd": lambda: poison(b, h, s, d),
        "bshd": lambda: poison(b, s, h, d).transpose(1, 2),
        "padded": lambda: poison(b, s + 3, h, d + 16)[:, 1:-2, :, 8:-8].transpose(1, 2),
        "offset": lambda: poison(b * h * s * d + 2)[1:-1].view(b, h, s, d),
        "stepped": lambda: poison(b, h, s, 2 * d)[..., ::2],
        "transposed": lambda: poison(b, h, d, s).transpose(2, 3),
    }[layout]()
    return view.copy_(values)


def make_call(
    batch=2, heads=2, q_len=37, kv_len=53, head_dim=64, *, kv_heads=None, value_dim=None,
    dtype=torch.float32, device="cpu", layouts=("bshd",) * 3, mask=None, mask_shape=None,
    causal=False, scale=None, seed=0,
):  # fmt: skip
    """A call with normal values. A mask hides a third of the keys, and all from some queries."""
    generator = torch.Generator().manual_seed(seed)
    kv_heads, value_dim = kv_heads or heads, value_dim or head_dim
    sizes = [(heads, q_len, head_dim), (kv_heads, kv_len, head_dim), (kv_heads, kv_len, value_dim)]
    q, k, v = (
        strided(torch.randn(batch, *size, generator=generator).to(device, dtype), layout)
        for size, layout in zip(sizes, layouts, strict=True)
    )
    if mask is None:
        return Call(q, k, v, None, causal, scale)
    size = mask_shape or (batch, heads, q_len, kv_len)
    seen = torch.rand(size, generator=generator) > 1 / 3
    if len(size) > 1 and size[-2] > 1:
        seen &= torch.rand(*size[:-1], 1, generator=generator) > 0.1
    if mask != "bool":
        bias = torch.randn(size, generator=generator).where(seen, -math.inf)
        seen = bias.to(torch.float32 if mask == "float32" else dtype)
    return Call(q, k, v, seen.to(device), causal, scale)


def random_call(seed, device="cpu", *, longest=200, head_dims=HEAD_DIMS, dtypes=DTYPES):
    """A call that draws on every feature of the op."""
    draw = random.Random(seed)
    batch, kv_heads = draw.choice([1, 2]), draw.choice([1, 2])
    heads = kv_heads * draw.choice([1, 1, 2, 3])
    q_len, kv_len = (draw.choice([1, 64, 77, *draw.sample(range(2, longest), 4)]) for _ in "qk")
    head_dim = draw.choice(head_dims)
    plain = draw.random() < 0.6
    mask_shape = [draw.choice([n, n, 1]) for n in (batch, heads, q_len)]
    mask_shape.append(draw.choice([kv_len] * 7 + [1]))
    return make_call(
        batch, heads, q_len, kv_len, head_dim,
        kv_heads=kv_heads,
        value_dim=draw.choice(head_dims) if draw.random() < 0.2 else head_dim,
        dtype=draw.choice(dtypes),
        device=device,
        layouts=[draw.choice(LAYOUTS[:3] if plain else LAYOUTS) for _ in "qkv"],
        mask=draw.choice((None, None, *MASKS)),
        mask_shape=tuple(mask_shape[draw.choice([0, 0, 0, 1, 2, 3]) :]),
        causal=draw.random() < 0.35,
        scale=draw.choice([None] * 6 + [0.3, 0.02, -0.2, 0.0]),
        seed=seed,
    )  # fmt: skip


def torch_attention(call, dtype):
    """torch's own plain implementation, in a given precision."""
    q, k, v = (t.to(dtype) for t in call[:3])
    bias = torch.zeros(q.size(2), k.size(2), dtype=dtype, device=q.device)
    if call.mask is not None and call.mask.dtype == torch.bool:
        bias = bias.where(call.mask, -math.inf)
    elif call.mask is not None:
        bias = bias + call.mask.to(dtype)
    if call.causal:
        bias = bias.where(torch.ones_like(bias, dtype=torch.bool).tril(), -math.inf)
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v, bias, scale=call.scale, enable_gqa=True)


def check_against_float64(out, call):
    """Every element is within a few roundings of the exact result, and the whole within one."""
    exact = torch_attention(call, torch.float64)
    assert (out.shape, out.dtype) == (exact.shape, call.q.dtype), call
    assert out.isfinite().all(), call
    error = (out.double() - exact).abs()
    # float32 loses more in its sums than in its last rounding, as torch's own kernel shows.
    summing = (torch_attention(call, torch.float32).double() - exact).abs()
    eps = torch.finfo(out.dtype).eps
    assert error.max() <= 4 * summing.max() + 2 * eps * call.v.abs().max().double(), call
    assert error.norm() <= 3 * summing.norm() + 2 * eps * exact.norm(), call
    assert not out[exact.eq(0).all(-1)].any(), call
