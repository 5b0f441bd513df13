"""Seeded random convolutions, and what they must give, worked out in float64."""

import random

import torch
import torch.nn.functional as F

EPSILON = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 2**-18}


def normed(x, gamma, silu=True):
    x = x / x.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30) * gamma[:, None, None, None]
    return x * x.sigmoid() if silu else x


def expected(x, weight, bias=None, **options):
    get = {k: v.double() if torch.is_tensor(v) else v for k, v in options.items()}.get
    x, (times, size) = x.double(), weight.shape[2:4]
    if get("input_bias") is not None:
        x = x + get("input_bias")[:, None, None, None]
    if get("gamma") is not None:
        x = normed(x, get("gamma"))
    if get("upsample"):
        x = F.interpolate(x, scale_factor=(1, 2, 2))
    stride, time_stride, frames = get("stride", 1), get("time_stride", 1), x.shape[2]
    x = x if get("history") is None else torch.cat([get("history"), x], 2)
    history = x[:, :, time_stride - times :] if times > time_stride else None
    border = {(1, 1): (0, 0), (3, 1): (1, 1), (3, 2): (0, 1), (5, 1): (2, 2)}[size, stride]
    x = F.pad(x, (*border, *border, frames + times - time_stride - x.shape[2], 0))
    bias = None if bias is None else bias.double()
    out = F.conv3d(x, weight.double(), bias, (time_stride, stride, stride)) + get("residual", 0)
    second = None if get("next_gamma") is None else normed(out, get("next_gamma"))
    return None if get("only_normed") else out, second, history


def draw_call(seed, dtype, device, outputs=(3, 8, 40), channels=(3, 16, 40), size=12):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def draw(*shape, scale=1.0):
        x = (scale * torch.randn(shape, generator=generator)).to(device, dtype)
        if len(shape) != 5 or (form := rng.choice("rccs")) == "r":
            return x
        x = x.movedim(1, -1).contiguous()
        return (x if form == "c" else torch.cat([x, x], -1)[..., shape[1] :]).movedim(-1, 1)

    times, across, options = rng.choice(
        [(3, 3, {})] * 4
        + [(1, 3, {"upsample": True})] * 2
        + [(3, 1, {}), (1, 1, {}), (2, 5, {}), (3, 3, {"stride": 2}), (1, 3, {"stride": 2})]
        + [(3, 1, {"time_stride": 2})]
    )
    time_stride, stride = options.get("time_stride", 1), options.get("stride", 1)
    batch, deep, wide = rng.choice([1, 1, 2]), rng.choice(channels), rng.choice(outputs)
    frames, height, width = (
        rng.randint(time_stride, 4),
        rng.randint(2, size),
        rng.randint(2, 2 * size),
    )
    scale = 2 if options.get("upsample") else 1
    out = batch, wide, frames // time_stride, height * scale // stride, width * scale // stride
    past = rng.randint(0, times - time_stride)
    shapes = {
        "bias": (wide,),
        "input_bias": (deep,),
        "gamma": (deep,),
        "residual": out,
        "next_gamma": (wide,),
    }
    call = {name: draw(*shape) for name, shape in shapes.items() if rng.random() < 0.5} | options
    if past:
        call["history"] = draw(batch, deep, past, height, width)
    call["only_normed"] = "next_gamma" in call and rng.random() < 0.5
    weight = draw(wide, deep, times, across, across, scale=(deep * times * across**2) ** -0.5)
    return {"x": draw(batch, deep, frames, height, width), "weight": weight, **call}


def describe(call):
    return {name: tuple(x.shape) if torch.is_tensor(x) else x for name, x in call.items()}


def assert_exact(out, wanted, epsilon=None, note=None):
    """Every element is within a few roundings of its own size, or of a typical element's."""
    assert (out is None) == (wanted is None), note
    if out is not None:
        assert out.shape == wanted.shape, note
        assert out.is_contiguous(memory_format=torch.channels_last_3d), note
        size = wanted.abs() + wanted.square().mean().sqrt()
        excess = (out.double() - wanted).abs() / (4 * (epsilon or EPSILON[out.dtype]) * size)
        assert excess.max() <= 1, f"{(~(excess <= 1)).sum()} up to {excess.max():.3g}x off: {note}"


def check(op, call, epsilon=None):
    before = {name: x.clone() for name, x in call.items() if torch.is_tensor(x)}
    for out, wanted in zip(op.conv3d(**call), expected(**call), strict=True):
        assert_exact(out, wanted, epsilon, describe(call))
    assert all(torch.equal(call[name], x) for name, x in before.items())
