"""What each spatial op means, in plain PyTorch. Native back ends override what they do faster.

Every method takes arguments that the front has checked, in any strides. Images come back
channels-last and everything else row-major.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Kernels know an activation by its place here.
ACTIVATIONS = (None, "silu", "gelu", "quick_gelu", "geglu")

_LAST = torch.channels_last


class Shortcut(NamedTuple):
    """A 1x1 convolution of another input, added to the result of `conv2d`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    skip: Tensor | None = None
    """More input channels, after those of `x`."""


def join(x: Tensor, skip: Tensor | None) -> Tensor:
    return x if skip is None else torch.cat((x, skip), 1)


def _float(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.to(torch.promote_types(x.dtype, torch.float32))


class ReferenceKernels:
    """The portable back end, and the base class of the others."""

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        return []

    def has_epilogues(self, dtype: torch.dtype, device: torch.device) -> bool:
        return False

    def group_norm(
        self,
        x: Tensor,
        groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        skip: Tensor | None,
        input_bias: Tensor | None,
        shift: Tensor | None,
        silu: bool,
    ) -> Tensor:
        y = join(x, skip).to(torch.promote_types(x.dtype, torch.float32)).contiguous()
        for added in (input_bias, shift):
            if added is not None:
                y = y + added[..., None, None]
        # torch folds the mean into the bias, where a large one is rounded after it is scaled.
        y = torch.unflatten(y, 1, (groups, y.size(1) // groups))
        y = (y - y.mean((2, 3, 4), keepdim=True)).flatten(1, 2)
        y = torch.group_norm(y, groups, _float(weight), _float(bias), eps)
        return (F.silu(y) if silu else y).to(x.dtype).contiguous(memory_format=_LAST)

    def layer_norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps).contiguous()

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = (x + residual).contiguous()
        return total, self.layer_norm(total, weight, bias, eps)

    def activation(self, x: Tensor, name: str) -> Tensor:
        if name == "geglu":
            half = x.size(-1) // 2
            return (x[..., :half] * F.gelu(x[..., half:])).contiguous()
        if name == "quick_gelu":
            return (x * torch.sigmoid(1.702 * x)).contiguous()
        return (F.silu(x) if name == "silu" else F.gelu(x)).contiguous()

    def bias_add(
        self, x: Tensor, bias: Tensor | None, residual: Tensor | None, residual_bias: Tensor | None
    ) -> Tensor:
        out = x.clone(memory_format=_LAST if x.dim() == 4 else torch.contiguous_format)
        for added in (bias, residual_bias):
            if added is not None:
                out += added[:, None, None] if x.dim() == 4 else added
        return out if residual is None else out.add_(residual)

    def upsample_nearest(self, x: Tensor, height: int, width: int) -> Tensor:
        out: Tensor = F.interpolate(x, size=(height, width), mode="nearest")
        return out.contiguous(memory_format=_LAST)

    def timestep_embedding(
        self, timesteps: Tensor, width: int, cos_first: bool, shift: float, scale: float
    ) -> Tensor:
        half = width // 2
        steps = torch.arange(half, dtype=torch.float32, device=timesteps.device)
        angles = scale * (timesteps[:, None] * torch.exp(-math.log(10000) * steps / (half - shift)))
        waves = (angles.cos(), angles.sin()) if cos_first else (angles.sin(), angles.cos())
        return torch.cat(waves, -1)

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: str | None,
        residual: Tensor | None,
    ) -> Tensor:
        out = F.linear(x, weight, bias).contiguous()
        if activation is not None:
            return self.activation(out, activation)
        return out if residual is None else out.add_(residual)

    def linears(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> list[Tensor]:
        return [self.linear(x, w, b, None, None) for w, b in zip(weights, biases, strict=True)]

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: int,
        padding: tuple[int, int],
        upsample: bool,
        residual: Tensor | None,
        shortcut: Shortcut | None,
    ) -> Tensor:
        out = self.convolve(x, weight, bias, stride, padding, upsample)
        if shortcut is not None:
            residual = F.conv2d(join(shortcut.x, shortcut.skip), shortcut.weight, shortcut.bias)
        return out if residual is None else out.add_(residual)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: int,
        padding: tuple[int, int],
        upsample: bool,
    ) -> Tensor:
        if upsample:
            x = self.upsample_nearest(x, 2 * x.size(2), 2 * x.size(3))
        if padding[0] != padding[1]:
            x, padding = F.pad(x, padding * 2), (0, 0)
        return F.conv2d(x, weight, bias, stride, padding[0]).contiguous(memory_format=_LAST)
