import pytest
import torch
import torch.nn.functional as F

from tests.ops.spatial.exact import assert_exact, wide
from tests.ops.spatial.test_pointwise import MEANINGS

# A library rounds after each of its steps.
ROUNDINGS = 4


def check_linear(op, draw, rows, inputs, outputs, activation=None, residual=False):
    x, weight, bias = draw(*rows, inputs), draw(outputs, inputs, scale=inputs**-0.5), draw(outputs)
    added = draw(*rows, outputs) if residual else None
    expected = F.linear(*wide(x, weight, bias))
    expected = MEANINGS[activation](expected) if activation else expected
    expected = expected + wide(added)[0] if residual else expected
    return lambda: assert_exact(
        op.linear(x, weight, bias, activation=activation, residual=added), expected, ROUNDINGS
    )


def check_linears(op, draw, rows, inputs, sizes):
    x = draw(*rows, inputs)
    weights = [draw(size, inputs, scale=inputs**-0.5) for size in sizes]
    biases = [draw(size) if index % 2 else None for index, size in enumerate(sizes)]
    expected = [F.linear(*wide(x, *layer)) for layer in zip(weights, biases, strict=True)]

    def check():
        for out, wanted in zip(op.linears(x, weights, biases), expected, strict=True):
            assert_exact(out.contiguous(), wanted, ROUNDINGS)

    return check


def check_conv(op, draw, shape, outputs, taps=3, residual=False, shortcut=(), **options):
    x, bias = draw(*shape), draw(outputs)
    weight = draw(outputs, shape[1], taps, taps, scale=(shape[1] * taps * taps) ** -0.5)
    padding = options.setdefault("padding", taps // 2)
    image = F.interpolate(*wide(x), scale_factor=2) if options.get("upsample") else wide(x)[0]
    image = F.pad(image, padding * 2 if isinstance(padding, tuple) else (padding,) * 4)
    expected = F.conv2d(image, *wide(weight, bias), options.get("stride", 1))
    if residual:
        options["residual"] = draw(*expected.shape)
        expected += wide(options["residual"])[0]
    if shortcut:
        parts = [draw(shape[0], channels, *expected.shape[2:]) for channels in shortcut]
        layer = draw(outputs, sum(shortcut), 1, 1, scale=sum(shortcut) ** -0.5), draw(outputs)
        options["shortcut"] = op.Shortcut(parts[0], *layer, *parts[1:])
        expected += F.conv2d(torch.cat(wide(*parts), 1), *wide(*layer))
    return lambda: assert_exact(op.conv2d(x, weight, bias, **options), expected, ROUNDINGS)


@pytest.mark.parametrize("activation", [None, *MEANINGS])
@pytest.mark.parametrize("sizes", [((2, 77), 72, 192), ((3,), 13, 10), ((), 64, 64)], ids=str)
def test_linear_applies_its_activation(op, draw, sizes, activation):
    check_linear(op, draw, *sizes, activation)()


def test_linear_adds_its_residual(op, draw):
    check_linear(op, draw, (2, 65), 128, 96, residual=True)()


@pytest.mark.parametrize("sizes", [(64, 64, 64), (32, 96) * 15, (7, 32)], ids=len)
def test_linears_gives_each_layer_its_own_result(op, draw, sizes):
    check_linears(op, draw, (2, 5), 40, sizes)()


CONVOLUTIONS = {
    "plain": {"shape": (2, 32, 9, 7), "outputs": 64},
    "pointwise": {"shape": (2, 40, 5, 5), "outputs": 32, "taps": 1, "residual": True},
    "strided": {"shape": (1, 32, 9, 12), "outputs": 32, "stride": 2},
    "padded at the end": {"shape": (2, 8, 8, 7), "outputs": 32, "stride": 2, "padding": (0, 1)},
    "from latents": {"shape": (2, 4, 8, 8), "outputs": 32},
    "to colours": {"shape": (1, 32, 8, 8), "outputs": 3},
    "to latents": {"shape": (2, 72, 5, 9), "outputs": 8},
    "few outputs": {"shape": (2, 64, 5, 9), "outputs": 12},
    "among latents": {"shape": (2, 4, 5, 9), "outputs": 8, "taps": 1},
    "ragged": {"shape": (1, 5, 6, 6), "outputs": 7, "residual": True, "stride": 3},
    "upsampled": {"shape": (1, 8, 3, 5), "outputs": 32, "upsample": True},
    "upsampled and folded": {"shape": (2, 8, 17, 19), "outputs": 32, "upsample": True},
    "shortcut": {"shape": (2, 32, 6, 6), "outputs": 32, "shortcut": (24,)},
    "shortcut of two": {"shape": (2, 32, 6, 6), "outputs": 32, "shortcut": (72, 16)},
    "one pixel": {"shape": (3, 32, 1, 1), "outputs": 32, "residual": True},
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions(op, draw, case):
    check_conv(op, draw, **CONVOLUTIONS[case])()
