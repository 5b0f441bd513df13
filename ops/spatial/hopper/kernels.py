"""Fits linear layers and convolutions to the GEMM kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild.ops.library import Call
from opbuild.ops.spatial.hopper.gemm import Gemm, Sizes, steps_of
from opbuild.ops.spatial.hopper.maps import PACK
from opbuild.ops.spatial.hopper.plan import BAND, DEPTH, MANY_LAYERS
from opbuild.ops.spatial.hopper.reshape import Reshapes
from opbuild.ops.spatial.layout import convolved_size, image, new_image, rows

_MAX_PIXELS = 2**28  # The kernel counts pixels in 32 bits, four to one when it upsamples.
_LARGE_WEIGHT = 2**23  # Elements. From here cuBLAS wins, unless there is an epilogue to fuse.
_FEW_OUTPUTS = 8  # Up to here, a 3x3 convolution is bound by reading its input nine times.
_LARGE_PIXELS = 2**16
_FOLD_FROM_PIXELS = 512  # On fewer, folding the weights costs more than it saves.


def _takes(x: Tensor, weights: Sequence[Tensor], multiple: int = BAND) -> bool:
    depth = x.shape[-1]
    return (
        depth % PACK == 0
        and 0 < x.numel() < depth * _MAX_PIXELS
        and all((size := weight.shape[0]) and size % multiple == 0 for weight in weights)
    )


class HopperGemms:
    """For fp16 and bf16. Each method returns `NotImplemented` where torch's libraries do better."""

    def __init__(
        self,
        build_gemm: Callable[..., Any],
        build_reshapes: Callable[..., Any],
        doubled: Callable[[Tensor], Tensor],
    ) -> None:
        self.reshapes = Reshapes(build_reshapes)
        self.gemm = Gemm(build_gemm, self.reshapes)
        self._doubled = doubled

    def build_jobs(self, dtype: torch.dtype) -> list[Callable[[], object]]:
        # The largest tiles take longest to compile, so they start first.
        builds = sorted(self.gemm.builds.items(), key=lambda item: -item[0][0].sums)
        libraries = *(each for _, each in builds), self.reshapes.libraries
        return [job for each in libraries for job in each.jobs(dtype)]

    def linear(self, call: Call) -> Any:
        x, weights, activation = call.x, [call.weight], call.activation
        if not _takes(x, weights, 2 * BAND if activation == "geglu" else BAND):
            return NotImplemented
        if activation is None and call.residual is None and call.weight.numel() >= _LARGE_WEIGHT:
            return NotImplemented
        return self._multiply(rows(x), weights, [call.bias], activation, rows(call.residual))

    def linears(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any]) -> Any:
        if not weights or not _takes(x, weights):
            return NotImplemented
        x, outs = rows(x), list[Tensor]()
        size = math.ceil(len(weights) / math.ceil(len(weights) / MANY_LAYERS))
        for at in range(0, len(weights), size):
            some = weights[at : at + size]
            out = self._multiply(x, some, biases[at : at + size], None, None)
            outs += out.split_with_sizes([weight.shape[0] for weight in some], -1)
        return outs

    def _multiply(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        activation: str | None,
        residual: Tensor | None,
    ) -> Tensor:
        *leading, depth = x.shape
        count, halves = x.numel() // depth, 2 if activation == "geglu" else 1
        outputs = tuple([weight.shape[0] // halves for weight in weights])
        sizes = Sizes((1, depth, 1, count), (1, count), outputs, activation, residual is not None)
        layers = list(map(rows, weights)), list(map(rows, biases))
        return self.gemm.run(sizes, [x], *layers, residual, x.new_empty(*leading, sum(outputs)))

    def conv2d(self, call: Call) -> Any:
        x, weight, shortcut, stride = call.x, call.weight, call.shortcut, call.stride
        images, channels, height, width = x.shape
        outputs, _, taps, taps_across = weight.shape
        sources = [] if shortcut is None else [shortcut.x, shortcut.skip]
        sources = [source for source in sources if source is not None]
        shortcut_channels = tuple([source.shape[1] for source in sources])
        size = convolved_size(call)
        pixels = images * max(height * width, size[0] * size[1])
        if (
            taps != taps_across
            or stride > 2
            # Large images of few channels, as a ControlNet's hint, would be mostly padding.
            or (taps > 1 and channels <= DEPTH // 2 and outputs < 128 and pixels >= _LARGE_PIXELS)
            or pixels >= _MAX_PIXELS
            or any(count % PACK for count in shortcut_channels)
            or (outputs % BAND and (call.residual is not None or shortcut is not None))
        ):
            return NotImplemented
        window = taps, stride, call.padding, call.upsample
        if window == (3, 1, (1, 1), False) and outputs <= _FEW_OUTPUTS:
            return self._convolve_by_taps(call)
        if window == (1, 1, (0, 0), False) and max(channels, outputs) < BAND:
            return self.reshapes.mix(x, rows(weight), rows(call.bias))
        # TMA is slow on rows under 128 bytes, and cannot read ragged ones.
        deep = steps_of(channels) * DEPTH if channels < DEPTH or channels % PACK else channels
        wide = outputs + -outputs % BAND
        if (deep, wide) != (channels, outputs):
            return self._convolve_padded(call, deep, wide)

        out, weight = new_image(x, images, outputs, *size), image(weight)
        worth_folding = shortcut is None and images * height * width >= _FOLD_FROM_PIXELS
        fold = window == (3, 1, (1, 1), True) and worth_folding
        if fold:
            weight, taps, size = self.reshapes.fold_taps(weight), 2, (height, width)
        elif call.upsample:
            x = self._doubled(x)
        residual, weights, shortcut_bias = image(call.residual), [weight], None
        if shortcut is not None:
            weights, shortcut_bias = [weight, image(shortcut.weight)], rows(shortcut.bias)
        options = taps, stride, call.padding[0], fold, shortcut_channels
        sizes = Sizes(x.shape, size, (outputs,), None, residual is not None, *options)
        inputs, biases = [image(x), *map(image, sources)], [rows(call.bias)]
        return self.gemm.run(sizes, inputs, weights, biases, residual, out, shortcut_bias)

    def _convolve_padded(self, call: Call, channels: int, outputs: int) -> Any:
        refit, images = self.reshapes.refit, call.x.shape[0]
        x, weight = refit(call.x, images, channels), refit(call.weight, outputs, channels)
        if (bias := call.bias) is not None:
            bias = refit(bias[None, :, None, None], 1, outputs).view(-1)
        out = self.conv2d(call._replace(x=x, weight=weight, bias=bias))
        return refit(out, images, call.weight.shape[0])

    def _convolve_by_taps(self, call: Call) -> Tensor:
        outputs, channels, _, _ = call.weight.shape
        each_tap = call.weight.permute(0, 2, 3, 1).reshape(9 * outputs, channels, 1, 1)
        each_tap = self.reshapes.refit(each_tap, 9 * outputs + -9 * outputs % BAND, channels)
        taps = self.conv2d(call._replace(weight=each_tap, bias=None, padding=(0, 0)))
        return self.reshapes.add_taps(taps, rows(call.bias), outputs)
