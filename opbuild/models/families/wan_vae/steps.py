"""Runs some layers of Wan's VAE on the video op, keeping the library's cache of earlier frames."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from opbuild.models.fused.layers import Module
from opbuild.models.fused.ops import attend

if TYPE_CHECKING:
    from opbuild.ops.video import Video

_REPEAT = "Rep"  # What the library caches for an upsampler that has seen only the first frame.


class Step(NamedTuple):
    run: Callable[[Chunk, Module, Step | None], None]
    """Takes the step that follows, too."""
    module: Module
    norm: Module = None
    """The norm that it starts with, which the step before may do in its epilogue."""


class Chunk:
    """Some frames on their way through the layers. It alone holds them, so they are freed early."""

    def __init__(self, op: Video, x: Tensor, cache: Any, index: Any, first: bool) -> None:
        self.op, self.cache, self.index, self.first = op, cache, index, first
        self.x: Any = x
        self.normed: Tensor | None = None
        """`x` after the next step's norm and SiLU, if the last step has done them."""

    def run(self, steps: Sequence[Step]) -> None:
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            step.run(self, step.module, following)

    def convolve(self, weight: Tensor, bias: Tensor | None, norm: Module, **options: Any) -> None:
        """Go on through a norm and SiLU, if any, and a convolution that reads the cache."""
        x, gamma = self.x, _gamma(norm)
        if self.normed is not None:
            x, gamma = self.normed, None
        self.x = self.normed = None
        if self.cache is None or weight.shape[2] == 1:
            self.x, self.normed, _ = self.op.conv3d(x, weight, bias, gamma=gamma, **options)
            return
        history, reach = self.cached(), weight.shape[2] - options.get("time_stride", 1)
        if isinstance(history, Tensor):
            history = history if history.shape[2] <= reach else history[:, :, -reach:]
            options["history"] = history.to(x.device)
        self.x, self.normed, kept = self.op.conv3d(x, weight, bias, gamma=gamma, **options)
        self.keep(kept)

    def handing_to(self, following: Step | None, weight: Tensor) -> dict[str, Any]:
        """The options with which a convolution also does the next step's norm."""
        if following is None or following.norm is None or not self.op.norms_in_epilogue(weight):
            return {}
        return {"next_gamma": _gamma(following.norm), "only_normed": following.run is head}

    def cached(self) -> Any:
        return self.cache[self.index[0]]

    def keep(self, frames: object) -> None:
        self.cache[self.index[0]] = frames
        self.index[0] += 1


def _gamma(norm: Module) -> Tensor | None:
    return None if norm is None else norm.gamma.flatten()


def convolution(chunk: Chunk, conv: Module, following: Step | None) -> None:
    chunk.convolve(conv.weight, conv.bias, None, **chunk.handing_to(following, conv.weight))


def head(chunk: Chunk, half: Module, following: Step | None) -> None:
    chunk.convolve(half.conv_out.weight, half.conv_out.bias, half.norm_out)


def resnet(chunk: Chunk, block: Module, following: Step | None) -> None:
    first, second, shortcut, residual = block.conv1, block.conv2, block.conv_shortcut, chunk.x
    if not isinstance(shortcut, torch.nn.Identity):
        residual = chunk.op.conv3d(residual, shortcut.weight, shortcut.bias)[0]
    options = chunk.handing_to(following, second.weight)
    if chunk.op.norms_in_epilogue(first.weight):
        gamma = _gamma(block.norm2)
        chunk.convolve(first.weight, first.bias, block.norm1, next_gamma=gamma, only_normed=True)
    else:
        # The norm adds the bias as it reads, which spares cuDNN's result a pass.
        chunk.convolve(first.weight, None, block.norm1)
        options["input_bias"] = first.bias
    chunk.convolve(second.weight, second.bias, block.norm2, residual=residual, **options)


def attention(chunk: Chunk, block: Module, following: Step | None) -> None:
    x, to_qkv, weight = chunk.x, block.to_qkv, block.proj.weight[:, :, None]
    batch, channels, frames, height, width = x.shape
    chunk.x = chunk.op.rms_norm(x, block.norm.gamma.flatten())
    chunk.convolve(to_qkv.weight[:, :, None], to_qkv.bias, None)
    q, k, v = chunk.x.movedim(1, -1).view(batch * frames, height * width, -1).chunk(3, -1)
    attended = attend(q, k, v, 1, None, False, None)
    chunk.x = attended.reshape(batch, frames, height, width, channels).movedim(-1, 1)
    chunk.convolve(weight, block.proj.bias, None, residual=x, **chunk.handing_to(following, weight))


def upsampler(chunk: Chunk, block: Module, following: Step | None) -> None:
    batch, conv = chunk.x.shape[0], block.resample[1]
    if block.mode == "upsample3d" and chunk.cache is not None:
        if chunk.cached() is None:
            chunk.keep(_REPEAT)
        else:
            convolution(chunk, block.time_conv, None)
            # The two halves of a frame's channels are two frames, so each pair is a short video.
            chunk.x = chunk.x.transpose(1, 2).flatten(0, 1).unflatten(1, (2, -1)).transpose(1, 2)
    weight = conv.weight[:, :, None]
    chunk.convolve(weight, conv.bias, None, upsample=True, **chunk.handing_to(following, weight))
    chunk.x, chunk.normed = _rejoined(chunk.x, batch), _rejoined(chunk.normed, batch)


def _rejoined(x: Tensor | None, batch: int) -> Tensor | None:
    if x is None or x.shape[0] == batch:
        return x
    return x.transpose(1, 2).view(batch, -1, x.shape[1], *x.shape[3:]).transpose(1, 2)


def downsampler(chunk: Chunk, block: Module, following: Step | None) -> None:
    conv = block.resample[1]
    chunk.convolve(conv.weight[:, :, None], conv.bias, None, stride=2)
    if block.mode == "downsample3d" and chunk.cache is not None:
        if chunk.cached() is None:
            chunk.keep(chunk.x.clone())
        else:
            chunk.convolve(block.time_conv.weight, block.time_conv.bias, None, time_stride=2)


def shortcut_block(steps: Sequence[Step], up: bool) -> Callable[..., None]:
    """Wan 2.2 adds each level's input to its result, resampled by a layer with no weights."""

    def run(chunk: Chunk, block: Module, following: Step | None) -> None:
        x = chunk.x
        chunk.run(steps)
        if up:
            _add_duplicates(chunk.x, x, block.avg_shortcut, chunk.first)
        else:
            chunk.x += block.avg_shortcut(x)

    return run


def _add_duplicates(out: Tensor, x: Tensor, layer: Module, first: bool) -> None:
    """`DupUp3D` repeats each channel and spreads the copies over a patch, which strides can say."""
    times, repeats = layer.factor_t, layer.repeats
    is_view = times in (1, 2) and layer.factor_s == 2 and 4 * times % repeats == 0
    if first or not is_view or out.shape[2] != times * x.shape[2]:
        out += layer(x, first_chunk=first)
        return
    patches = out.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, times))
    batch, channel, frame, line, pixel = x.stride()
    output, later, down, across = (n // repeats * channel for n in (4 * times, 4, 2, 1))
    patches += x.as_strided(patches.shape, (batch, output, frame, later, line, down, pixel, across))
