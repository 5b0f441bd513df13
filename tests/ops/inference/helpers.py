"""Awkward tensors, and a decoder's attention written out in float64."""

import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def awkward(rng, shape, dtype, device):
    """Random values in a random layout: dense, permuted, padded, misaligned or with gaps."""
    values = (torch.randn(shape) * (1 if dtype.is_floating_point else 40)).to(device, dtype)
    kind = rng.choice(["dense", "dense", "permuted", "padded", "misaligned", "gaps"])
    if kind == "dense":
        return values
    if kind == "permuted":
        return values.transpose(0, -2).contiguous().transpose(0, -2)
    size = shape[-1]
    wide = values.new_zeros((*shape[:-1], 2 * size + 16))
    part = {"padded": slice(16, 16 + size), "misaligned": slice(1, 1 + size)}
    return wide[..., part.get(kind, slice(0, 2 * size, 2))].copy_(values)


def assert_near(actual, expected, dtype=None):
    """The error's norm, over the expected one's, is within the dtype's rounding."""
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-9)
    assert error <= TOLERANCE[dtype or actual.dtype], f"relative error {error:.2e}"


def rotated(x, positions, rotary_dim, interleaved, theta=10000.0):
    """Rotary positions on [B, H, S, D], as a product of complex numbers."""
    x, half = x.double(), rotary_dim // 2
    if rotary_dim <= 0:
        return x
    turning, rest = x[..., :rotary_dim], x[..., rotary_dim:]
    real, imag = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.split(half, -1)
    speed = theta ** (-torch.arange(half, dtype=torch.float64, device=x.device) / half)
    z = torch.complex(real, imag) * torch.exp(1j * positions[:, None, :, None] * speed)
    parts = [torch.view_as_real(z).flatten(-2)] if interleaved else [z.real, z.imag]
    return torch.cat([*parts, rest], -1)


def whole_sequence(config, qkv, heads, kv_heads, norm_factor, bias=0.0, positions=None):
    """What decoding must give: the context, keys and values of every token at once."""
    batch, tokens, _ = qkv.shape
    split = qkv.double().unflatten(2, (heads + 2 * kv_heads, -1)).transpose(1, 2)
    q, k, v = split.split([heads, kv_heads, kv_heads], 1)
    rows = torch.arange(tokens, device=qkv.device)
    positions = rows.expand(batch, -1) if positions is None else positions
    rotary = (positions, config.rotary_dim, not config.rotate_half, config.rope_theta)
    q, k = rotated(q, *rotary), rotated(k, *rotary)
    wide_k, wide_v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    scores = q @ wide_k.mT * norm_factor**2 + bias
    age = rows[:, None] - rows
    if config.triangular_masking:
        scores = scores.masked_fill(age < 0, -torch.inf)
    if config.local_attention:
        scores = scores.masked_fill(age >= config.window_size, -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ wide_v).transpose(1, 2).flatten(2), k, v


def small_cache(workspace, device, **changes):
    sizes = {"layers": 2, "batch": 2, "heads": 2, "max_tokens": 8, "head_size": 8}
    return workspace.kv_cache(**{**sizes, "dtype": torch.float32, "device": device, **changes})


def tokens(count, device, batch=2):
    """Keys and values that fit `small_cache`."""
    return torch.randn(2, batch, 2, count, 8, device=device).unbind()


def captured(call):
    """A plain CUDA graph of a call that was warmed up on a side stream, and its result."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result
