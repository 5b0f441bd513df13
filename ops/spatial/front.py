"""The spatial op's methods. Each body is the reference, which runs where no kernel does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opbuild.ops.checks import FLOATS
from opbuild.ops.library import Op, needs_dispatcher, operator
from opbuild.ops.spatial import checks, layout
from opbuild.ops.spatial.layout import Shortcut, convolve, join
from opbuild.ops.spatial.native import Kernels

_LAST = torch.channels_last


class SpatialInference(Op[Kernels]):
    """Fused pieces of UNets, VAEs and text encoders, for inference in fp16, bf16 and fp32.

    Images are `[N, C, H, W]` and come back channels-last. Inputs may have any strides, but are
    copied unless they are channels-last (images) or contiguous (everything else).
    """

    Shortcut = Shortcut

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        """The builds that calls with this dtype would start. They may run in parallel threads."""
        return self.kernels.build_jobs(dtype, device) if dtype in FLOATS else []

    def has_epilogues(self, x: Tensor) -> bool:
        """Whether `linear` and `conv2d` of such a tensor add a residual without a pass for it."""
        return self.kernels.has_epilogues(x.dtype, x.device)

    @operator("spatial_group_norm", check=checks.group_norm, fake=layout.normed)
    def group_norm(
        self,
        x: Tensor,
        groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        *,
        skip: Tensor | None = None,
        input_bias: Tensor | None = None,
        shift: Tensor | None = None,
        silu: bool = False,
    ) -> Tensor:
        """GroupNorm of `cat([x, skip], 1) + input_bias + shift`, then SiLU if asked.

        `input_bias` is `[C]`, as a convolution's; `shift` is `[N or 1, C]`, as a time embedding.
        """
        y = join(x, skip).float().contiguous()
        for added in (input_bias, shift):
            if added is not None:
                y = y + added[..., None, None]
        # torch folds the mean into the bias, where a large one is rounded after it is scaled.
        y = torch.unflatten(y, 1, (groups, y.size(1) // groups))
        y = (y - y.mean((2, 3, 4), keepdim=True)).flatten(1, 2)
        weight, bias = (None if t is None else t.float() for t in (weight, bias))
        y = torch.group_norm(y, groups, weight, bias, eps)
        return (F.silu(y) if silu else y).to(x.dtype).contiguous(memory_format=_LAST)

    @operator("spatial_layer_norm", check=checks.layer_norm)
    def layer_norm(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor:
        """LayerNorm over the last dimension."""
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps).contiguous()

    @operator("spatial_add_layer_norm", check=checks.add_layer_norm)
    def add_layer_norm(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> tuple[Tensor, Tensor]:
        """`x + residual`, and the LayerNorm of that sum."""
        total = (x + residual).contiguous()
        return total, F.layer_norm(total, x.shape[-1:], weight, bias, eps)

    @operator("spatial_activation", check=checks.activation)
    def activation(self, x: Tensor, name: str) -> Tensor:
        """One of "silu", "gelu", "quick_gelu" and "geglu"."""
        if name == "geglu":
            half = x.size(-1) // 2
            return (x[..., :half] * F.gelu(x[..., half:])).contiguous()
        if name == "quick_gelu":
            return (x * torch.sigmoid(1.702 * x)).contiguous()
        return (F.silu(x) if name == "silu" else F.gelu(x)).contiguous()

    def geglu(self, x: Tensor) -> Tensor:
        """The first half of the last dimension times the exact GELU of the second half."""
        return self.activation(x, "geglu")

    @operator("spatial_bias_add", check=checks.bias_add)
    def bias_add(
        self,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        residual_bias: Tensor | None = None,
    ) -> Tensor:
        """`x + bias + residual + residual_bias`.

        Biases run along the channels when `x` has four dimensions, and else along the last.
        """
        out = x.clone(memory_format=_LAST if x.dim() == 4 else torch.contiguous_format)
        for added in (bias, residual_bias):
            if added is not None:
                out += added[:, None, None] if x.dim() == 4 else added
        return out if residual is None else out.add_(residual)

    @operator("spatial_upsample_nearest", check=checks.upsample_nearest, fake=layout.resampled)
    def upsample_nearest(self, x: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """Nearest-neighbour resampling to `(height, width)`; twice the size by default."""
        out: Tensor = F.interpolate(x, size=layout.new_size(x, size), mode="nearest")
        return out.contiguous(memory_format=_LAST)

    @operator("spatial_timestep_embedding", check=checks.timestep_embedding)
    def timestep_embedding(
        self,
        timesteps: Tensor,
        width: int,
        *,
        cos_first: bool = False,
        shift: float = 1.0,
        scale: float = 1.0,
    ) -> Tensor:
        """Sines and cosines of `[N]` timesteps, as `[N, width]` in float32.

        Frequency `i` of `width / 2` is `scale * 10000 ** (-i / (width / 2 - shift))`.
        """
        half = width // 2
        steps = torch.arange(half, dtype=torch.float32, device=timesteps.device)
        angles = scale * (timesteps[:, None] * torch.exp(-math.log(10000) * steps / (half - shift)))
        waves = (angles.cos(), angles.sin()) if cos_first else (angles.sin(), angles.cos())
        return torch.cat(waves, -1)

    @operator("spatial_linear", check=checks.linear, fake=layout.projected)
    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`x @ weight.T + bias`, then an activation or a residual add."""
        out = F.linear(x, weight, bias).contiguous()
        if activation is not None:
            return self.activation(out, activation)
        return out if residual is None else out.add_(residual)

    # No operator, as the results of one may not share memory.
    def linears(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
    ) -> list[Tensor]:
        """Several linear layers of one input. The results may be columns of one matrix."""
        biases = [None] * len(weights) if biases is None else biases
        checks.linears(x, weights, biases)
        if needs_dispatcher(x, *weights, *biases):
            return [self.linear(x, w, b) for w, b in zip(weights, biases, strict=True)]
        return self.kernels.linears(x, weights, biases)

    @operator(
        "spatial_conv2d", check=checks.conv2d, fake=layout.convolved, types={"padding": "SymInt[]"}
    )
    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        stride: int = 1,
        padding: int | tuple[int, int] = 0,
        upsample: bool = False,
        residual: Tensor | None = None,
        shortcut: layout.Shortcut | None = None,
    ) -> Tensor:
        """A convolution, plus a residual or a 1x1 `Shortcut` convolution of another input.

        `padding` is the zeros `(before, after)` along both axes. `upsample` doubles the size of
        `x` first, by nearest neighbours.
        """
        out = convolve(self.upsample_nearest(x) if upsample else x, weight, bias, stride, padding)
        if shortcut is not None:
            residual = F.conv2d(join(shortcut.x, shortcut.skip), shortcut.weight, shortcut.bias)
        return out if residual is None else out.add_(residual)
