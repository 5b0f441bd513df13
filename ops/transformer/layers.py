"""The two kinds of work in a block, and what each means in plain PyTorch."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    """`layer_norm(x, weight, bias) * (1 + scale) + shift`, over the last dimension."""

    x: Tensor
    """`[batch, length, width]`."""
    scale: Tensor | None = None
    """`[batch or 1, length or 1, width]`, as is `shift`."""
    shift: Tensor | None = None
    eps: float = 1e-6
    weight: Tensor | None = None
    bias: Tensor | None = None
    out: Tensor | None = None

    @property
    def width(self) -> int:
        return self.x.shape[2]


class Linear(NamedTuple):
    """`x @ weight.T + bias` and one epilogue: GELU, a gated residual, or RMSNorm and rotation."""

    x: Tensor
    """`[batch, length, depth]`."""
    weight: Tensor | None = None
    """`[width, depth]`. Without one, the epilogue applies to `x` itself."""
    bias: Tensor | None = None
    gelu: bool = False
    """The tanh approximation."""
    gate: Tensor | None = None
    """`[batch or 1, length or 1, width]`. The result is `residual + gate * y`."""
    residual: Tensor | None = None
    norm: Tensor | None = None
    """The weight of an RMSNorm over each run of `len(norm)` columns: a head, or the whole row."""
    eps: float = 1e-6
    rotary: Tensor | None = None
    """`[length, head size / 2, 2]` in fp32: the cosine and sine that turn each adjacent pair."""
    tail: Tensor | None = None
    """More input columns, after those of `x`."""
    out: Tensor | None = None

    @property
    def width(self) -> int:
        return self.x.shape[2] if self.weight is None else self.weight.shape[0]

    @property
    def has_heads(self) -> bool:
        return self.norm is not None or self.rotary is not None

    @property
    def has_epilogue(self) -> bool:
        return self.gelu or self.has_heads or self.gate is not None or self.residual is not None


def reference(layer: Norm | Linear) -> Tensor:
    y = _normalised(layer) if isinstance(layer, Norm) else _projected(layer)
    if layer.out is not None:
        return layer.out.copy_(y)
    return y.to(layer.x.dtype, copy=y is layer.x).contiguous()


def _normalised(layer: Norm) -> Tensor:
    y = F.layer_norm(layer.x.float(), layer.x.shape[-1:], eps=layer.eps)
    y = y if layer.weight is None else y * layer.weight
    y = y if layer.bias is None else y + layer.bias
    y = y if layer.scale is None else y * (1 + layer.scale.float())
    return y if layer.shift is None else y + layer.shift


def _projected(layer: Linear) -> Tensor:
    y = layer.x if layer.tail is None else torch.cat((layer.x, layer.tail), -1)
    y = (y if layer.weight is None else F.linear(y, layer.weight, layer.bias)).float()
    if layer.gelu:
        y = F.gelu(y, approximate="tanh")
    if (norm := layer.norm) is not None:
        y = (
            F.rms_norm(y.unflatten(-1, (-1, len(norm))), norm.shape, eps=layer.eps) * norm
        ).flatten(2)
    if layer.rotary is not None:
        cos, sin = layer.rotary[:, None].unbind(-1)
        even, odd = y.unflatten(-1, (-1, *layer.rotary.shape[1:])).unbind(-1)
        y = torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(2)
    y = y if layer.gate is None else y * layer.gate
    return y if layer.residual is None else y + layer.residual
