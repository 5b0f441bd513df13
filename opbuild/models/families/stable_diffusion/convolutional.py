"""Fused `forward`s of the resnets, resamplers, up blocks, VAE halves and time embeddings."""

from __future__ import annotations

from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opbuild.models.families.stable_diffusion import images
from opbuild.models.families.stable_diffusion.batching import time_projection
from opbuild.models.fused import layers, layout
from opbuild.models.fused.forward import is_untouched, runs
from opbuild.models.fused.layers import Module
from opbuild.models.fused.ops import build_in_parallel, loaded_spatial_op, spatial_op
from opbuild.models.fused.trial import on_trial


def resnet_objection(block: Module) -> str | None:
    if block.upsample is not None or block.downsample is not None:
        return "it resamples inside the block"
    plain = ("default", "group") if block.time_emb_proj is None else ("default",)
    if block.time_embedding_norm not in plain:
        return f"its time embedding is applied by {block.time_embedding_norm!r}"
    if layers.activation_name(block.nonlinearity) != "silu":
        return "its activation is not a plain SiLU"
    return None


def resnet(block: Module, input_tensor: Tensor, temb: Any) -> Any:
    if _resnet_fits(block, temb):
        return _resnet(block, input_tensor, None, temb)
    if is_untouched(block.nonlinearity) or on_trial():
        return NotImplemented
    # A hook on the activation may call `.view()` on the images that the stock code makes.
    layout.give_back(block.conv1)
    return type(block).forward(block, input_tensor.contiguous(), temb)


def _resnet_fits(block: Module, temb: Any) -> bool:
    projects = block.time_emb_proj is not None
    return projects == (temb is not None) and not resnet_objection(block)


def _resnet(block: Module, x: Tensor, skip: Tensor | None, temb: Tensor | None) -> Tensor:
    """The block on `cat([x, skip], 1)`, which is never made if all layers are stock."""
    norm, shortcut = block.norm1, block.conv_shortcut
    op = None if skip is None else layers.group_norm_op(norm, x, skip)
    if op and shortcut is not None:
        hidden = op.group_norm(x, *layers.affine(norm), skip=skip, silu=True)
    else:
        x, skip = _join(x, skip), None
        hidden = layers.group_norm(norm, x, block.nonlinearity)
    hidden = _first_conv_and_norm(block, hidden, temb)
    if not layers.is_inactive(block.dropout):
        hidden = layers.call(block.dropout, hidden)

    conv = block.conv2
    if shortcut is None:
        out = layers.conv(conv, hidden, x)
    elif (
        (op := layers.conv_op(conv, hidden, x, skip))
        and layers.conv_op(shortcut, x)
        and (*shortcut.weight.shape[2:], shortcut.stride[0], shortcut.padding[0]) == (1, 1, 1, 0)
    ):
        second = op.Shortcut(x, shortcut.weight, shortcut.bias, skip)
        out = op.conv2d(hidden, conv.weight, conv.bias, shortcut=second, **layers.window(conv))
    else:
        out = layers.conv(conv, hidden, layers.conv(shortcut, _join(x, skip)))
    return out if block.output_scale_factor == 1 else out / block.output_scale_factor


def _join(x: Tensor, skip: Tensor | None) -> Tensor:
    return x if skip is None else torch.cat([x, skip], dim=1)


def _first_conv_and_norm(block: Module, x: Tensor, temb: Tensor | None) -> Tensor:
    """The convolution's bias and the time embedding are added by the norm, as it reads."""
    conv, norm, bias = block.conv1, block.norm2, None
    if (op := layers.conv_op(conv, x)) and layers.group_norm_op(norm, x):
        x, bias = op.conv2d(x, conv.weight, **layers.window(conv)), conv.bias
    else:
        x = layers.conv(conv, x)
    shift = None if temb is None else time_projection(block, temb)
    op = layers.group_norm_op(norm, x, shift)
    if op and (shift is None or shift.size(0) in (1, x.size(0))):
        return op.group_norm(x, *layers.affine(norm), input_bias=bias, shift=shift, silu=True)
    for added in (bias, shift):
        x = x if added is None else x + added[..., None, None]
    return layers.group_norm(norm, x, block.nonlinearity)


def _up_block(
    block: Module, x: Tensor, skips: tuple[Tensor, ...], temb: Any, size: Any, **prompt: Any
) -> Any:
    if all(getattr(block, name, None) for name in ("s1", "s2", "b1", "b2")):  # FreeU
        return NotImplemented
    transformers = block.attentions if prompt else repeat(None)
    for index, (layer, transformer) in enumerate(zip(block.resnets, transformers, strict=False)):
        if runs(layer, resnet) and _resnet_fits(layer, temb):
            x = _resnet(layer, x, skips[-1 - index], temb)
        else:
            x = layer(_join(x, skips[-1 - index]), temb)
        x = x if transformer is None else transformer(x, **prompt, return_dict=False)[0]
    for upsampler in block.upsamplers or ():
        x = upsampler(x, size)
    return x


def up_block(
    block: Module,
    hidden_states: Tensor,
    res_hidden_states_tuple: tuple[Tensor, ...],
    temb: Any = None,
    upsample_size: Any = None,
) -> Any:
    return _up_block(block, hidden_states, res_hidden_states_tuple, temb, upsample_size)


def cross_attention_up_block(
    block: Module,
    hidden_states: Tensor,
    res_hidden_states_tuple: tuple[Tensor, ...],
    temb: Any = None,
    encoder_hidden_states: Any = None,
    cross_attention_kwargs: Any = None,
    upsample_size: Any = None,
    attention_mask: Any = None,
    encoder_attention_mask: Any = None,
) -> Any:
    return _up_block(
        *(block, hidden_states, res_hidden_states_tuple, temb, upsample_size),
        encoder_hidden_states=encoder_hidden_states,
        cross_attention_kwargs=cross_attention_kwargs,
        attention_mask=attention_mask,
        encoder_attention_mask=encoder_attention_mask,
    )


def resampler_objection(block: Module) -> str | None:
    if block.norm is not None:
        return "it has a norm"
    if not block.use_conv or getattr(block, "use_conv_transpose", False):
        return "it has no plain convolution"
    return None if getattr(block, "interpolate", True) else "it does not interpolate"


def upsample(block: Module, hidden_states: Tensor, output_size: Any = None) -> Any:
    if hidden_states.dim() != 4 or resampler_objection(block):
        return NotImplemented
    conv = block.conv if block.name == "conv" else block.Conv2d_0
    if on_trial():
        return conv(F.interpolate(hidden_states, output_size, None if output_size else 2.0))
    if not (op := spatial_op(hidden_states)):
        return NotImplemented
    doubled = 2 * hidden_states.size(2), 2 * hidden_states.size(3)
    if output_size is None or tuple(output_size) == doubled:
        return layers.conv(conv, hidden_states, upsample=True)
    return layers.conv(conv, op.upsample_nearest(hidden_states, tuple(output_size)))


def downsample(block: Module, hidden_states: Tensor) -> Any:
    if resampler_objection(block):
        return NotImplemented
    return layers.conv(block.conv, hidden_states, pad_end=block.padding == 0)


def _first_layer(half: Module, x: Tensor, row_major: bool) -> Tensor:
    build_in_parallel(half, x)
    x = layers.conv(half.conv_in, x)
    return x.contiguous() if row_major else x


def _last_layers(half: Module, x: Tensor) -> Tensor:
    x = layers.group_norm(half.conv_norm_out, x, half.conv_act)
    return layers.conv(half.conv_out, x).contiguous()


def decoder(half: Module, sample: Tensor, latent_embeds: Any = None) -> Any:
    if latent_embeds is not None:
        return NotImplemented
    with images.guarded(half) as row_major:
        sample = half.mid_block(_first_layer(half, sample, row_major), None)
        for block in half.up_blocks:
            sample = block(sample, None)
    return _last_layers(half, sample)


def encoder(half: Module, sample: Tensor) -> Any:
    with images.guarded(half) as row_major:
        sample = _first_layer(half, sample, row_major)
        for block in half.down_blocks:
            sample = block(sample)
        return _last_layers(half, half.mid_block(sample))


def timesteps(layer: Module, timesteps: Tensor) -> Any:
    width, shift = layer.num_channels, layer.downscale_freq_shift
    if timesteps.dim() != 1 or width % 2 or width // 2 == shift:
        return NotImplemented
    op = layers.fuses_gemms(timesteps) and loaded_spatial_op(timesteps := timesteps.float())
    if not op:
        return NotImplemented
    first = layer.flip_sin_to_cos
    return op.timestep_embedding(timesteps, width, cos_first=first, shift=shift, scale=layer.scale)


def time_embedding(block: Module, sample: Tensor, condition: Any = None) -> Any:
    if block.act is None or block.post_act is not None:
        return NotImplemented
    if condition is not None:
        sample = sample + block.cond_proj(condition)
    return layers.linear(block.linear_2, layers.activated_linear(block.linear_1, block.act, sample))
