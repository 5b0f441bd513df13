"""The classes that we know, and what each must look like to be fused."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from opbuild.models.fused import batching, clip, convolutional, layers, transformer
from opbuild.models.fused.layers import Module


@dataclass(frozen=True)
class Block:
    kind: str
    """What the report calls it."""
    fused: Callable[..., Any]
    children: str | None = None
    """The names that its submodules may have; None for any."""
    objection: Callable[[Module], str | None] = lambda module: None
    makes_images: bool = False

    def why_not(self, module: Module) -> str | None:
        """What keeps this instance stock, if anything does."""
        if _parameters(self.fused) not in ([], _parameters(type(module).forward)):
            return "its forward takes other arguments in this version of the library"
        known = None if self.children is None else self.children.split()
        if extra := [n for n, _ in module.named_children() if known is not None and n not in known]:
            return f"it has unknown parts: {', '.join(extra)}"
        return self.objection(module)


@cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    found = list(inspect.signature(function).parameters.values())[1:]
    return [p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


_BATCHED = Block("batched time and prompt projections", batching.batched_model)
_TEXT_MODEL = Block("CLIP text model", clip.text_model)
_VAE_PARTS = "conv_in down_blocks mid_block up_blocks conv_norm_out conv_act conv_out"

BLOCKS = {
    "diffusers.UNet2DConditionModel": _BATCHED,
    "diffusers.ControlNetModel": _BATCHED,
    "diffusers.Encoder": Block("VAE encoder", convolutional.encoder, _VAE_PARTS, makes_images=True),
    "diffusers.Decoder": Block("VAE decoder", convolutional.decoder, _VAE_PARTS, makes_images=True),
    "diffusers.ResnetBlock2D": Block(
        "resnet",
        convolutional.resnet,
        "norm1 conv1 time_emb_proj norm2 dropout conv2 nonlinearity upsample downsample "
        "conv_shortcut",
        convolutional.resnet_objection,
        makes_images=True,
    ),
    "diffusers.UpBlock2D": Block(
        "up block", convolutional.up_block, "resnets upsamplers", makes_images=True
    ),
    "diffusers.CrossAttnUpBlock2D": Block(
        "up block",
        convolutional.cross_attention_up_block,
        "resnets attentions upsamplers",
        makes_images=True,
    ),
    "diffusers.Upsample2D": Block(
        "upsampler",
        convolutional.upsample,
        "norm conv Conv2d_0",
        convolutional.resampler_objection,
        makes_images=True,
    ),
    "diffusers.Downsample2D": Block(
        "downsampler",
        convolutional.downsample,
        "norm conv Conv2d_0",
        convolutional.resampler_objection,
        makes_images=True,
    ),
    "diffusers.Timesteps": Block("time embedding", convolutional.timesteps, ""),
    "diffusers.TimestepEmbedding": Block(
        "time embedding", convolutional.time_embedding, "linear_1 cond_proj act linear_2 post_act"
    ),
    "diffusers.Transformer2DModel": Block(
        "spatial transformer",
        transformer.spatial_transformer,
        "norm proj_in transformer_blocks proj_out",
        transformer.spatial_transformer_objection,
        makes_images=True,
    ),
    "diffusers.BasicTransformerBlock": Block(
        "transformer block",
        transformer.transformer_block,
        "norm1 attn1 norm2 attn2 norm3 ff fuser",
        transformer.transformer_block_objection,
    ),
    "diffusers.Attention": Block(
        "attention",
        transformer.attention,
        "group_norm to_q to_k to_v to_out to_qkv to_kv processor",
        transformer.attention_objection,
    ),
    "diffusers.FeedForward": Block(
        "feed-forward", transformer.feed_forward, "net", transformer.feed_forward_objection
    ),
    "transformers.CLIPTextModel": _TEXT_MODEL,
    "transformers.CLIPTextTransformer": _TEXT_MODEL,
    "transformers.CLIPEncoder": Block("CLIP encoder", clip.encoder, "layers"),
    "transformers.CLIPEncoderLayer": Block(
        "CLIP layer", clip.encoder_layer, "self_attn layer_norm1 mlp layer_norm2"
    ),
    "transformers.CLIPAttention": Block(
        "attention", clip.attention, "k_proj v_proj q_proj out_proj"
    ),
}

# Fused only where their parent is one of LAYER_OWNERS.
LONE_LAYERS = {
    "torch.Conv2d": Block("convolution", layers.lone_conv, makes_images=True),
    "torch.GroupNorm": Block("group norm", layers.lone_group_norm, makes_images=True),
}
LAYER_OWNERS = frozenset(
    f"diffusers.{name}"
    for name in (
        "UNet2DConditionModel",
        "ControlNetModel",
        "AutoencoderKL",
        "ControlNetConditioningEmbedding",
    )
)

# These only hand tensors from one child to the next, in any memory layout.
CONTAINERS = LAYER_OWNERS | {
    "diffusers.MultiControlNetModel",
    "diffusers.DownBlock2D",
    "diffusers.CrossAttnDownBlock2D",
    "diffusers.UNetMidBlock2D",
    "diffusers.UNetMidBlock2DCrossAttn",
    "diffusers.DownEncoderBlock2D",
    "diffusers.UpDecoderBlock2D",
    "transformers.CLIPTextModelWithProjection",
}

# A child under one of these names is handed the image that flows through the model.
IMAGE_SLOTS = frozenset(
    {"down_blocks", "mid_block", "up_blocks", "resnets", "attentions", "upsamplers", "downsamplers"}
)

# The caller receives what these layers and models return, so it is row-major.
OUTPUT_SLOTS = frozenset({"conv_out", "quant_conv"})
VAE_HALVES = frozenset({"diffusers.Encoder", "diffusers.Decoder"})
ROW_MAJOR_MODELS = VAE_HALVES | {"diffusers.UNet2DConditionModel"}
