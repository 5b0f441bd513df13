"""Launches the GEMM kernel for linear layers and convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild.ops.gpu import gpu_of
from opbuild.ops.library import Call
from opbuild.ops.spatial.hopper.plan import BAND, DEPTH, MANY_LAYERS, Problem, plan
from opbuild.ops.spatial.layout import ACTIVATIONS, Shortcut, convolved_size, image, new_image, rows
from opbuild.ops.spatial.native import Libraries

_PACK = 8  # Elements in 16 bytes, which TMA wants between pixels.
_MAX_PIXELS = 2**28  # The kernel counts pixels in 32 bits, four to one when it upsamples.
_FEW_OUTPUTS = 8  # Up to here, a 3x3 convolution is bound by reading its input nine times.
_LARGE_PIXELS = 2**16
_FOLD_FROM_PIXELS = 512  # On fewer, folding the weights costs more than it saves.


def _steps(channels: int) -> int:
    return -(-channels // DEPTH)


class HopperGemms:
    """For fp16 and bf16. Each method returns `NotImplemented` where torch's libraries do better."""

    def __init__(self, build: Callable[..., Any], doubled: Callable[[Tensor], Tensor]) -> None:
        self.libraries = Libraries(build)
        self._doubled = doubled

    def build_jobs(self, dtype: torch.dtype) -> list[Callable[[], object]]:
        return self.libraries.jobs(dtype)

    def _takes(self, x: Tensor, weights: Sequence[Tensor], multiple: int = BAND) -> bool:
        depth = x.shape[-1]
        return (
            depth % _PACK == 0
            and 0 < x.numel() < depth * _MAX_PIXELS
            and all((size := weight.shape[0]) and size % multiple == 0 for weight in weights)
        )

    def linear(self, call: Call) -> Any:
        x, weights, activation = call.x, [call.weight], call.activation
        if not self._takes(x, weights, 2 * BAND if activation == "geglu" else BAND):
            return NotImplemented
        return self._multiply(x, weights, [call.bias], activation, rows(call.residual))

    def linears(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any]) -> Any:
        if not weights or not self._takes(x, weights):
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
        sizes, depth = [weight.shape[0] for weight in weights], x.shape[-1]
        outputs = sum(sizes) // (2 if activation == "geglu" else 1)
        count, boundary = x.numel() // depth, math.gcd(*sizes[:-1])
        shape = 1, 1, count, outputs, _steps(depth)
        problem = Problem(*shape, 1, activation, False, len(sizes), boundary, residual is not None)
        line = rows(x).as_strided((1, depth, 1, count), (0, 1, 0, depth))
        out = x.new_empty(*x.shape[:-1], outputs)
        layers = list(map(rows, weights)), list(map(rows, biases))
        self._launch(problem, line, layers, residual, None, out, 1, 0)
        return out

    def conv2d(self, call: Call) -> Any:
        x, weight, shortcut, stride = call.x, call.weight, call.shortcut, call.stride
        images, channels, height, width = x.shape
        outputs, _, taps, taps_across = weight.shape
        sources = [] if shortcut is None else [shortcut.x, shortcut.skip]
        shortcut_channels = [source.shape[1] for source in sources if source is not None]
        size = convolved_size(call)
        pixels = images * max(height * width, size[0] * size[1])
        if (
            taps != taps_across
            or stride > 2
            # Large images of few channels, as a ControlNet's hint, would be mostly padding.
            or (taps > 1 and channels <= DEPTH // 2 and outputs < 128 and pixels >= _LARGE_PIXELS)
            or pixels >= _MAX_PIXELS
            or any(count % _PACK for count in shortcut_channels)
            or (outputs % BAND and (call.residual is not None or shortcut is not None))
        ):
            return NotImplemented
        window = taps, stride, call.padding, call.upsample
        if window == (3, 1, (1, 1), False) and outputs <= _FEW_OUTPUTS:
            return self._convolve_by_taps(call)
        if window == (1, 1, (0, 0), False) and max(channels, outputs) < BAND:
            out = new_image(x, images, outputs, height, width)
            self.libraries[x.dtype].mix(x, rows(weight), rows(call.bias), out)
            return out
        # TMA is slow on rows under 128 bytes, and cannot read ragged ones.
        deep = _steps(channels) * DEPTH if channels < DEPTH or channels % _PACK else channels
        wide = outputs + -outputs % BAND
        if (deep, wide) != (channels, outputs):
            x, weight = self._refit(x, images, deep), self._refit(weight, wide, deep)
            if (bias := call.bias) is not None:
                bias = self._refit(bias[None, :, None, None], 1, wide).view(-1)
            out = self.conv2d(call._replace(x=x, weight=weight, bias=bias))
            return self._refit(out, images, outputs)

        out, weight = new_image(x, images, outputs, *size), image(weight)
        worth_folding = shortcut is None and images * height * width >= _FOLD_FROM_PIXELS
        fold = window == (3, 1, (1, 1), True) and worth_folding
        if fold:
            folded = x.new_empty(4 * outputs, 2, 2, channels)
            self.libraries[x.dtype].fold_taps(weight, folded)
            weight, taps, size = folded, 2, (height, width)
        elif call.upsample:
            x = self._doubled(x)
        steps = taps * taps * _steps(channels) + sum(map(_steps, shortcut_channels))
        residual, layers = image(call.residual), ([weight], [rows(call.bias)])
        problem = Problem(
            images, *size, outputs, steps, stride, upsampled=fold, residual=residual is not None
        )
        self._launch(problem, image(x), layers, residual, shortcut, out, taps, call.padding[0])
        return out

    def _convolve_by_taps(self, call: Call) -> Tensor:
        x, (outputs, channels, _, _) = call.x, call.weight.shape
        each_tap = call.weight.permute(0, 2, 3, 1).reshape(9 * outputs, channels, 1, 1)
        each_tap = self._refit(each_tap, 9 * outputs + -9 * outputs % BAND, channels)
        taps = self.conv2d(call._replace(weight=each_tap, bias=None, padding=(0, 0)))
        out = new_image(x, x.shape[0], outputs, x.shape[2], x.shape[3])
        self.libraries[x.dtype].add_taps(taps, rows(call.bias), out)
        return out

    def _launch(
        self,
        problem: Problem,
        x: Tensor,
        layers: tuple[list[Tensor], Sequence[Tensor | None]],
        residual: Tensor | None,
        shortcut: Shortcut | None,
        out: Tensor,
        taps: int,
        padding: int,
    ) -> None:
        processors = gpu_of(x.device).multiprocessors
        chosen = plan(problem, processors)
        second: tuple[Tensor | None, ...] = (None,) * 4
        if shortcut is not None:
            head, weight, bias, tail = shortcut
            second = image(head), image(tail), image(weight), rows(bias)
        sums = None
        if chosen.splits > 1:
            sums = x.new_empty(chosen.splits, out.numel(), dtype=torch.float32)
        tensors = x, *layers, residual, *second, out, sums
        sizes = problem.height, problem.width, problem.outputs
        window = taps, problem.stride, padding, problem.upsampled
        activation = ACTIVATIONS.index(problem.activation)
        self.libraries[x.dtype].gemm(*tensors, *sizes, *window, activation, *chosen, processors)

    def _refit(self, x: Tensor, images: int, channels: int) -> Tensor:
        """`x` cut, or filled with zeros, along its first two dimensions."""
        if x.shape[:2] == (images, channels):
            return x
        out = new_image(x, images, channels, x.shape[2], x.shape[3])
        self.libraries[x.dtype].refit(x, out)
        return out
