"""The causal video VAE of Wan 2.1 and 2.2, and Qwen-Image's, which differs only in its names."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opbuild.models.families.family import Block, Family, Model
from opbuild.models.families.wan_vae.blocks import OP, QWEN, WAN, qwen_block, wan_block, why_stock
from opbuild.plugin.selection import load_op

_MODELS = (
    "diffusers.models.autoencoders.autoencoder_kl_wan.AutoencoderKLWan",
    "diffusers.models.autoencoders.autoencoder_kl_qwenimage.AutoencoderKLQwenImage",
)
_HEAD = "conv_in mid_block norm_out nonlinearity conv_out"
_BLOCKS = {
    "Encoder3d": ("VAE encoder", f"down_blocks {_HEAD}"),
    "Decoder3d": ("VAE decoder", f"up_blocks {_HEAD}"),
    "MidBlock": ("middle block", "resnets attentions"),
    "UpBlock": ("up block", "resnets upsamplers"),
    "ResidualUpBlock": ("up block", "resnets upsampler avg_shortcut"),
    "ResidualDownBlock": ("down block", "resnets downsampler avg_shortcut"),
    "ResidualBlock": ("resnet", "norm1 conv1 norm2 dropout conv2 nonlinearity conv_shortcut"),
    "Resample": ("resampler", "resample time_conv"),
    "AttentionBlock": ("attention", "norm to_qkv proj"),
}


def _convolution_builds(half: Any, dtype: torch.dtype, device: torch.device) -> Any:
    outputs = {layer.out_channels for layer in half.modules() if hasattr(layer, "out_channels")}
    return load_op(OP, device=device).build_jobs(dtype, device, outputs)


def _block(prefix: str, name: str, fused: Callable[..., Any]) -> Block:
    kind, children = _BLOCKS[name]
    head_size = (lambda block: block.dim) if name == "AttentionBlock" else None
    builds = _convolution_builds if name in ("Encoder3d", "Decoder3d") else None
    aside = partial(why_stock, fused=fused, prefix=prefix)
    return Block(kind, fused, children, aside=aside, head_size=head_size, build_jobs=builds)


FAMILY = Family(
    # A call is some dozens of long kernels, and it writes to the lists that it is given.
    models=dict.fromkeys(_MODELS, Model(graphed=(), ops=(OP,))),
    blocks=dict.fromkeys(_MODELS, Block())
    | {
        prefix + name: _block(prefix, name, fused)
        for prefix, fused in ((WAN, wan_block), (QWEN, qwen_block))
        for name in _BLOCKS
    },
)
