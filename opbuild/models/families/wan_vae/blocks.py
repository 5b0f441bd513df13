"""The fused `forward` of every block: it lists the steps of all that lies below, and runs them.

If any layer below is not as the library made it, the block runs its stock code, and its children
decide for themselves. So a hook sees the arguments, and the row-major tensors, that it would see.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from opbuild.models.families.wan_vae import steps
from opbuild.models.families.wan_vae.steps import Chunk, Step
from opbuild.models.fused import layers
from opbuild.models.fused.forward import inlines, is_inlined, is_stock, runs
from opbuild.models.fused.layers import Module
from opbuild.models.fused.library_code import code_of
from opbuild.models.fused.ops import are_plain, build_in_parallel, find_op

OP = "video"
WAN = "diffusers.models.autoencoders.autoencoder_kl_wan.Wan"
QWEN = "diffusers.models.autoencoders.autoencoder_kl_qwenimage.QwenImage"

_UP, _DOWN = (WAN.removesuffix("Wan") + name for name in ("DupUp3D", "AvgDown3D"))
_LAYERS = "CausalConv3d", "RMS_norm", "Upsample"


@inlines(*(f"{WAN}{layer}.forward" for layer in _LAYERS), f"{_UP}.forward")
def wan_block(block: Module, *args: Any, **kwargs: Any) -> Any:
    return _forward(block, wan_block, WAN, *args, **kwargs)


@inlines(*(f"{QWEN}{layer}.forward" for layer in _LAYERS))
def qwen_block(block: Module, *args: Any, **kwargs: Any) -> Any:
    return _forward(block, qwen_block, QWEN, *args, **kwargs)


def _forward(
    block: Module,
    fused: Callable[..., Any],
    prefix: str,
    /,
    x: Tensor,
    feat_cache: Any = None,
    feat_idx: Any = None,
    first_chunk: bool = False,
    **unknown: object,
) -> Any:
    if unknown or (feat_cache is not None and feat_idx is None) or not are_plain(x):
        return NotImplemented
    if x.dim() != 5 or not x.numel():
        return NotImplemented
    try:
        found = _Planner(fused, prefix, x).steps_of(block)
    except _StockError:
        return NotImplemented
    build_in_parallel(block, x, (OP,))
    if not (op := find_op(OP, x)):
        return NotImplemented
    chunk = Chunk(op, x, feat_cache, feat_idx, first_chunk)
    chunk.run(found)
    return chunk.x.contiguous()


@torch.no_grad()
def why_stock(block: Module, fused: Any, prefix: str) -> str | None:
    weight = next(block.parameters(), None)
    if weight is None or not code_of(type(block), fused.inlined).is_checked:
        return None
    try:
        _Planner(fused, prefix, weight).steps_of(block)
    except _StockError:
        return "something inside it has a hook, or is not as the library made it"
    return None


class _StockError(Exception):
    """A layer is not one that the steps can stand in for."""


def _require(condition: object) -> None:
    if not condition:
        raise _StockError


class _Planner:
    def __init__(self, fused: Callable[..., Any], prefix: str, x: Tensor) -> None:
        self._fused, self._prefix, self._x = fused, prefix, x
        # The library's layers reach these through super().
        _require(code_of(nn.Conv3d).is_checked and code_of(nn.Upsample).is_checked)

    def steps_of(self, block: Module) -> list[Step]:
        name = type(block).__name__.removeprefix(self._prefix.rpartition(".")[2])
        return _PLANS[name](self, block)

    def _below(self, *blocks: Module) -> list[Step]:
        present = [block for block in blocks if block is not None]
        _require(all(runs(block, self._fused) for block in present))
        return [step for block in present for step in self.steps_of(block)]

    def _check_window(self, conv: Module, size: tuple[int, ...], stride: tuple[int, ...]) -> None:
        weight = conv.weight
        _require(are_plain(self._x, weight, conv.bias) and weight.shape[2:] == size)
        _require(conv.groups == 1 and conv.padding_mode == "zeros")
        _require(tuple(conv.stride) == stride and max(conv.dilation) == 1)

    def _check_causal(self, conv: Module, times: int, size: int, time_stride: int = 1) -> None:
        _require(is_inlined(conv, f"{self._prefix}CausalConv3d"))
        self._check_window(conv, (times, size, size), (time_stride, 1, 1))
        zeros = (size // 2,) * 4 + (times - 1 if time_stride == 1 else 0, 0)
        _require(tuple(conv._padding) == zeros and tuple(conv.padding) == (0, 0, 0))
        _require("_conv_forward" not in vars(conv))

    def _check_conv2d(self, conv: Module, size: int, stride: int, padding: int) -> None:
        _require(is_stock(conv, layers.CONV) and tuple(conv.padding) == (padding, padding))
        self._check_window(conv, (size, size), (stride, stride))

    def _check_norm(self, norm: Module) -> None:
        _require(is_inlined(norm, f"{self._prefix}RMS_norm") and are_plain(self._x, norm.gamma))
        _require(norm.channel_first and norm.scale == norm.gamma.numel() ** 0.5)
        _require(type(norm.bias) is float and not norm.bias)

    def resnet(self, block: Module) -> list[Step]:
        for norm, conv in (block.norm1, block.conv1), (block.norm2, block.conv2):
            self._check_norm(norm)
            self._check_causal(conv, 3, 3)
        if not is_stock(block.conv_shortcut, "torch.nn.modules.linear.Identity"):
            self._check_causal(block.conv_shortcut, 1, 1)
        _require(layers.activation_name(block.nonlinearity) == "silu")
        _require(layers.is_inactive(block.dropout))
        return [Step(steps.resnet, block, block.norm1)]

    def attention(self, block: Module) -> list[Step]:
        self._check_norm(block.norm)
        for conv in block.to_qkv, block.proj:
            self._check_conv2d(conv, 1, 1, 0)
        return [Step(steps.attention, block)]

    def resampler(self, block: Module) -> list[Step]:
        both = block.resample
        _require(is_stock(both, "torch.nn.modules.container.Sequential") and len(both) == 2)
        first, conv = both
        if block.mode in ("upsample2d", "upsample3d"):
            _require(is_inlined(first, f"{self._prefix}Upsample") and first.size is None)
            _require((first.scale_factor, first.mode) == ((2.0, 2.0), "nearest-exact"))
            self._check_conv2d(conv, 3, 1, 1)
            step, time_stride = steps.upsampler, 1
        else:
            _require(is_stock(first, "torch.nn.modules.padding.ZeroPad2d"))
            _require(tuple(first.padding) == (0, 1, 0, 1) and not first.value)
            self._check_conv2d(conv, 3, 2, 0)
            step, time_stride = steps.downsampler, 2
        if block.mode.endswith("3d"):
            self._check_causal(block.time_conv, 3, 1, time_stride)
        return [Step(step, block)]

    def mid_block(self, block: Module) -> list[Step]:
        first, *others = block.resnets
        pairs = zip(block.attentions, others, strict=False)
        return self._below(first, *(each for pair in pairs for each in pair))

    def up_block(self, block: Module) -> list[Step]:
        upsampler = None if block.upsamplers is None else block.upsamplers[0]
        return self._below(*block.resnets, upsampler)

    def residual_up_block(self, block: Module) -> list[Step]:
        return self._with_shortcut(block, self._below(*block.resnets, block.upsampler), up=True)

    def residual_down_block(self, block: Module) -> list[Step]:
        return self._with_shortcut(block, self._below(*block.resnets, block.downsampler), up=False)

    def _with_shortcut(self, block: Module, inner: list[Step], up: bool) -> list[Step]:
        if block.avg_shortcut is None:
            return inner
        _require(inner and is_inlined(block.avg_shortcut, _UP if up else _DOWN))
        return [Step(steps.shortcut_block(inner, up), block, inner[0].norm)]

    def encoder(self, half: Module) -> list[Step]:
        return self._half(half, *half.down_blocks, half.mid_block)

    def decoder(self, half: Module) -> list[Step]:
        return self._half(half, half.mid_block, *half.up_blocks)

    def _half(self, half: Module, *blocks: Module) -> list[Step]:
        self._check_causal(half.conv_in, 3, 3)
        self._check_norm(half.norm_out)
        self._check_causal(half.conv_out, 3, 3)
        _require(layers.activation_name(half.nonlinearity) == "silu")
        last = Step(steps.head, half, half.norm_out)
        return [Step(steps.convolution, half.conv_in), *self._below(*blocks), last]


_PLANS: dict[str, Callable[[_Planner, Module], list[Step]]] = {
    "ResidualBlock": _Planner.resnet,
    "AttentionBlock": _Planner.attention,
    "Resample": _Planner.resampler,
    "MidBlock": _Planner.mid_block,
    "UpBlock": _Planner.up_block,
    "ResidualUpBlock": _Planner.residual_up_block,
    "ResidualDownBlock": _Planner.residual_down_block,
    "Encoder3d": _Planner.encoder,
    "Decoder3d": _Planner.decoder,
}
