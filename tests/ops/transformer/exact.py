"""The layers' results in float64, written apart from the op's reference."""

import math

import torch

from opbuild.ops.transformer import Norm
from tests.ops.spatial.exact import assert_exact


def expected(layer):
    layer = layer._make(x.double() if isinstance(x, torch.Tensor) else x for x in layer)
    return (_normalised if isinstance(layer, Norm) else _projected)(layer).cpu()


def _normalised(layer):
    centred = layer.x - layer.x.mean(-1, keepdim=True)
    y = centred / (centred.square().mean(-1, keepdim=True) + layer.eps).sqrt()
    y = y * _or(layer.weight, 1) + _or(layer.bias, 0)
    return y * (1 + _or(layer.scale, 0)) + _or(layer.shift, 0)


def _projected(layer):
    y = layer.x if layer.tail is None else torch.cat([layer.x, layer.tail], -1)
    if layer.weight is not None:
        y = y @ layer.weight.T + _or(layer.bias, 0)
    shape = y.shape
    if layer.gelu:
        y = y / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))
    if layer.norm is not None:
        y = y.reshape(-1, len(layer.norm))
        y = y / (y.square().mean(-1, keepdim=True) + layer.eps).sqrt() * layer.norm
    if layer.rotary is not None:
        pairs = torch.view_as_complex(
            y.reshape(*shape[:2], -1, *layer.rotary.shape[1:]).contiguous()
        )
        y = torch.view_as_real(pairs * torch.view_as_complex(layer.rotary.contiguous())[:, None])
    return y.reshape(shape) * _or(layer.gate, 1) + _or(layer.residual, 0)


def _or(tensor, number):
    return number if tensor is None else tensor


def check(op, layers):
    """Run the layers in one call. A GEMM may be rounded before its epilogue."""
    wanted = [expected(layer) for layer in layers]
    norms = isinstance(layers[0], Norm)
    outs = (op.norms if norms else op.linears)(layers)
    for layer, out, want in zip(layers, outs, wanted, strict=True):
        assert out is layer.out if layer.out is not None else out.is_contiguous()
        assert out.dtype == layer.x.dtype
        assert_exact(out.contiguous(), want, 1 if norms or layer.weight is None else 3)


def angles(draw, length, head_size):
    turn = 3 * draw(length, head_size // 2).float()
    return torch.stack([turn.cos(), turn.sin()], -1)


def inside(draw, batch, length, width, margin=8):
    """A slice of a larger tensor along every dimension."""
    return draw(batch + 1, length + 3, width + 2 * margin)[1:, 2:-1, margin:-margin]
