"""Every back end gives the results that float64 does, whatever the layouts."""

import random

import pytest
import torch

import opbuild
from tests.ops.spatial.exact import assert_exact, wide
from tests.ops.transformer.exact import angles, check, inside

WIDTHS = [8, 30, 200, 768, 1536, 2432, 3072, 5120, 12288, 25600]


@pytest.mark.parametrize("width", WIDTHS)
def test_norms_of_several_streams(op, draw, width):
    image, text = inside(draw, 2, 37, width), draw(2, 5, width, mean=3)
    scale, shift = draw(2, 1, 6 * width).chunk(6, -1)[1:3]
    by_token = draw(1, 37, 2 * width).float().chunk(2, -1)
    layers = [
        op.Norm(image, scale, shift),
        op.Norm(text, scale[:1], shift, 0.5, out=inside(draw, 2, 5, width)),
        op.Norm(image, *by_token),
        op.Norm(text, weight=draw(width).float(), bias=draw(width)),
        op.Norm(text, scale, weight=draw(width), bias=draw(width).float()),
        op.Norm(draw(1, 1, 16)),
    ]
    check(op, layers)
    check(op, [op.Norm(image, shift=shift, out=image)])


def test_a_large_mean_costs_a_norm_no_precision(device, draw):
    op = opbuild.load_op("diffusion_transformer")
    check(op, [op.Norm(draw(1, 9, 3072, mean=100))])


@pytest.mark.parametrize("width", WIDTHS)
def test_pointwise_epilogues_alone(op, draw, width):
    x, residual = inside(draw, 2, 19, width), inside(draw, 2, 19, width)
    layers = [
        op.Linear(draw(3, 2, width, scale=4), gelu=True),
        op.Linear(x, gate=draw(2, 1, width), residual=residual, out=residual),
        op.Linear(x, gate=draw(1, 19, width).float(), residual=draw(2, 19, width)),
        op.Linear(x, gate=draw(1, 1, width)),
        op.Linear(x, residual=x),
        op.Linear(x, out=inside(draw, 2, 19, width)),
    ]
    check(op, layers)


@pytest.mark.parametrize(
    ("heads", "size"),
    [(1, 8), (3, 16), (5, 6), (2, 72), (24, 64), (38, 64), (24, 128), (40, 128), (3, 256)],
)
def test_queries_and_keys_are_normalised_and_turned(op, draw, heads, size):
    width, rotary = heads * size, angles(draw, 30, size)
    joint = draw(2, 30, width)
    text, image = joint[:, :7], joint[:, 7:]
    layers = [
        op.Linear(text, norm=draw(size), rotary=rotary[:7], out=text),
        op.Linear(image, norm=draw(size).float(), rotary=rotary[7:], eps=0.5, out=image),
        op.Linear(inside(draw, 1, 30, width), norm=draw(width), rotary=rotary),
        op.Linear(draw(2, 3, width), norm=draw(size)),
        op.Linear(draw(2, 3, width), norm=draw(width)),
        op.Linear(draw(2, 15, width), rotary=rotary[::2]),
    ]
    check(op, layers)


@pytest.mark.parametrize(("batch", "length"), [(1, 150), (2, 70), (2, 2050)])
def test_a_block_of_two_streams(op, draw, batch, length):
    width, size, words = 128, 64, 13
    streams = draw(batch, words, width), draw(batch, length, width)
    places, rotary = (slice(0, words), slice(words, None)), angles(draw, words + length, size)
    q, k, v = (draw(batch, words + length, width) for _ in range(3))

    def linear(x, outputs=width, depth=width, **rest):
        return op.Linear(x, draw(outputs, depth, scale=depth**-0.5), draw(outputs), **rest)

    layers = []
    for x, at in zip(streams, places, strict=True):
        layers += [linear(x, norm=draw(size), rotary=rotary[at], out=to[:, at]) for to in (q, k)]
        layers += [linear(x, out=v[:, at])]
    check(op, layers)
    gate = draw(batch, 1, 2 * width)[..., width:]
    pairs = zip(streams, places, strict=True)
    check(op, [linear(v[:, at], gate=gate, residual=x, out=x) for x, at in pairs])
    check(op, [linear(x, 4 * width, gelu=True) for x in streams])
    check(op, [linear(q, depth=3 * width, tail=k.repeat(1, 1, 2), gate=gate.float(), residual=v)])
    check(op, [linear(q, norm=draw(width), rotary=rotary)])


def test_any_layout_of_any_operand(op, draw):
    rng = random.Random(0)

    def some(*shape):
        return rng.choice(
            [
                lambda: draw(*shape),
                lambda: draw(*shape[:-1], shape[-1] + 8)[..., 8:],
                lambda: draw(*shape[:-1], shape[-1] + 1)[..., 1:],
                lambda: draw(*shape[:-1], 2 * shape[-1])[..., ::2],
                lambda: draw(*shape[::-1]).permute(*reversed(range(len(shape)))),
                lambda: draw(torch.Size(shape).numel() + 1)[1:].view(shape),
            ]
        )()

    def maybe(*shape):
        return some(*shape) if rng.random() < 0.7 else None

    for _ in range(60):
        batch, length = rng.choice([1, 3]), rng.choice([1, 9])
        depth, more, width = (rng.choice([12, 32, 64]) for _ in range(3))
        rows, each = (
            (batch, length, width),
            (rng.choice([1, batch]), rng.choice([1, length]), width),
        )
        vectors = maybe(width), maybe(width)
        check(op, [op.Norm(some(*rows), maybe(*each), maybe(*each), 1e-6, *vectors, maybe(*rows))])
        epilogue = rng.choice(
            [
                {"gelu": True},
                {"gate": maybe(*each), "residual": maybe(*rows)},
                {"norm": maybe(width), "rotary": angles(draw, length, width)},
            ]
        )
        tail = maybe(batch, length, more)
        weight = some(width, depth + (0 if tail is None else more))
        product = op.Linear(some(batch, length, depth), weight, maybe(width), tail=tail, **epilogue)
        check(op, [product._replace(out=maybe(*rows))])
        check(op, [op.Linear(some(*rows), out=maybe(*rows), **epilogue)])


def test_nothing_beside_a_slice_is_written(op, draw):
    x, weight = draw(2, 5, 64), draw(64, 64)
    layers = [op.Norm(x), op.Linear(x, gelu=True), op.Linear(x, norm=weight[0])]
    for layer in [*layers, op.Linear(x, weight), op.Linear(x, weight, residual=x)]:
        whole = torch.full((3, 8, 80), 7, dtype=x.dtype, device=x.device)
        check(op, [layer._replace(out=whole[1:, 2:-1, 8:-8])])
        whole[1:, 2:-1, 8:-8] = 7
        assert (whole == 7).all()


def test_modulations_of_many_blocks(op, draw):
    x, weights = draw(2, 64), [draw(width, 64) for width in (384, 192, 128) * 5]
    biases = [draw(len(weight)) if len(weight) > 128 else None for weight in weights]
    for out, weight, bias in zip(op.modulations(x, weights, biases), weights, biases, strict=True):
        assert_exact(out.contiguous(), torch.nn.functional.linear(*wide(x, weight, bias)), 2)
