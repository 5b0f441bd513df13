"""What the CPU and all GPUs share: torch's convolution, with one pass of ours on either side."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opbuild.ops.library import Call
from opbuild.ops.spatial.layout import rows
from opbuild.ops.spatial.native import Libraries
from opbuild.ops.video import layout
from opbuild.ops.video.layout import LAST, Convolved, dense, new_video, pixels

_MAX_NORMED = 1024  # A warp holds a pixel in its registers.
_MAX_FRAMES = 2**16 - 1  # Frames and the batch are dimensions of a CUDA grid.


class Stage(NamedTuple):
    """One pass: `out` ends with `x + bias + residual`, after an RMS norm if there is a `gamma`.

    Earlier frames of `out` get `history`, and zeros before that. Lines and columns beyond those of
    `x` get zeros. `kept` gets the last frames once more. All but `x` are dense.
    """

    x: Tensor
    out: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    gamma: Tensor | None = None
    history: Tensor | None = None
    kept: Tensor | None = None
    silu: bool = True
    corners: bool = False
    """`x` is `[B, 4 * C, T, H / 2 + 1, W / 2 + 1]`, from a convolution by `_folded` weights."""


class Kernels:
    """The portable back end. Others add methods of the front's names, which take a `Call`."""

    def build_jobs(
        self, dtype: torch.dtype, device: torch.device, outputs: Collection[int]
    ) -> list[Callable[[], object]]:
        return []

    def norms_in_epilogue(self, weight: Tensor) -> bool:
        return False


class StagedKernels(Kernels):
    def __init__(self, build: Callable[..., Any]) -> None:
        self.libraries = Libraries(build)

    def build_jobs(
        self, dtype: torch.dtype, device: torch.device, outputs: Collection[int]
    ) -> list[Callable[[], object]]:
        return self.libraries.jobs(dtype)

    def stage(self, stage: Stage) -> None:
        self.libraries[stage.x.dtype].stage(*stage)

    def rms_norm(self, call: Call) -> Any:
        x = call.x
        if not _can_norm(call.gamma) or max(x.shape[0], x.shape[2]) > _MAX_FRAMES:
            return NotImplemented
        out = layout.normed(call)
        self.stage(Stage(pixels(x), out, gamma=rows(call.gamma), silu=call.silu))
        return out

    def conv3d(self, call: Any) -> Any:
        x, (outputs, channels, times, _, _) = call.x, call.weight.shape
        can_norm = _can_norm(call.gamma) and _can_norm(call.next_gamma)
        if not can_norm or max(x.shape[0], x.shape[2] + times) > _MAX_FRAMES:
            return NotImplemented
        deeper, wider = _missing(channels, x), _missing(outputs, x)
        if deeper or wider:
            out, normed, history = self.conv3d(_widened(call, deeper, wider))
            return _narrowed(out, outputs), normed, _narrowed(history, channels)
        vectors = call.bias, call.input_bias, call.gamma, call.next_gamma
        bias, input_bias, gamma, next_gamma = map(rows, vectors)
        ready = call._replace(
            x=pixels(x),
            bias=bias,
            history=dense(call.history),
            input_bias=input_bias,
            gamma=gamma,
            residual=dense(call.residual),
            next_gamma=next_gamma,
        )
        return self.convolve(ready)

    def convolve(self, call: Any) -> Convolved:
        """Serve a call whose channels are whole packs, and whose tensors a `Stage` can read."""
        # The first of a video's frames meets only the last taps, and so does a still image.
        times = call.weight.shape[2]
        idle = max(0, times - layout.past(call) - call.x.shape[2])
        before, after = layout.padding(call)
        window, history = self._window(call, layout.reach(call) - idle, after - before)
        weight = _folded(call.weight) if call.upsample else call.weight[:, :, idle:]
        sums = _convolve(window, weight, call.time_stride, call.stride, before)
        del window
        out, normed = self._finish(call, sums)
        return out, normed, history

    def _window(self, call: Call, lead: int, extra: int) -> tuple[Tensor, Tensor | None]:
        """The convolution's input with `lead` earlier frames and `extra` lines; and the history."""
        x, kept = call.x, layout.new_history(call)
        if kept is None and call.gamma is None and call.input_bias is None and not extra:
            return dense(x), None
        batch, channels, frames, height, width = x.shape
        window = new_video(x, (batch, channels, lead + frames, height + extra, width + extra))
        self.stage(Stage(x, window, call.input_bias, None, call.gamma, call.history, kept))
        return window, kept

    def _finish(self, call: Call, sums: Tensor) -> tuple[Tensor | None, Tensor | None]:
        shape, bias, residual = layout.out_shape(call), call.bias, call.residual
        strides = layout.strides(shape)
        out = new_video(sums, shape) if call.upsample else sums.as_strided(shape, strides)
        if call.upsample or bias is not None or residual is not None:
            self.stage(Stage(sums, out, bias, residual, corners=call.upsample))
        return self._with_norm(call, out)

    def _with_norm(self, call: Call, out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        if call.next_gamma is None:
            return out, None
        normed = out if call.only_normed else new_video(out, out.shape)
        self.stage(Stage(out, normed, gamma=call.next_gamma))
        return None if call.only_normed else out, normed


def _can_norm(gamma: Tensor | None) -> bool:
    """Channels of zeros, to fill a pack, would change the mean."""
    return gamma is None or (gamma.numel() <= _MAX_NORMED and not _missing(gamma.numel(), gamma))


def _missing(channels: int, like: Tensor) -> int:
    return -channels % (layout.PACK_BYTES // like.itemsize)


def _widened(call: Any, deeper: int, wider: int) -> Any:
    """The call with more channels and outputs, all zeros: an RGB video's have no whole pack."""

    def pad(x: Tensor | None, count: int) -> Tensor | None:
        if x is None or not count:
            return x
        if x.dim() == 1:
            return F.pad(x, (0, count))
        return F.pad(x.movedim(1, -1), (0, count)).movedim(-1, 1)

    return call._replace(
        x=pad(call.x, deeper),
        weight=F.pad(call.weight, (0, 0) * 3 + (0, deeper, 0, wider)),
        bias=pad(call.bias, wider),
        history=pad(call.history, deeper),
        input_bias=pad(call.input_bias, deeper),
        residual=pad(call.residual, wider),
    )


def _narrowed(x: Tensor | None, channels: int) -> Tensor | None:
    return x if x is None or x.shape[1] == channels else layout.copied(x[:, :channels])


def _folded(weight: Tensor) -> Tensor:
    """A 3x3 window of a doubled image as four 2x2 windows of the image, 4/9 of the arithmetic."""
    taps = weight.float()
    for _ in range(2):  # Each round makes the first axis of 3 taps a last one of 2 x 2.
        first, middle, last = taps.unbind(3)
        taps = torch.stack((first, middle + last, first + middle, last), -1)
    taps = taps.to(weight.dtype).reshape(*weight.shape[:3], 2, 2, 2, 2)
    return taps.permute(3, 5, 0, 2, 4, 6, 1).flatten(0, 2).movedim(-1, 1)


def _convolve(x: Tensor, weight: Tensor, time_stride: int, stride: int, padding: int) -> Tensor:
    weight = weight.contiguous(memory_format=LAST)
    if weight.shape[2] > 1 or time_stride > 1:
        strides = time_stride, stride, stride
        return dense(F.conv3d(x, weight, None, strides, (0, padding, padding)))
    # The libraries have more and better kernels for images.
    images = F.conv2d(x.transpose(1, 2).flatten(0, 1), weight[:, :, 0], None, stride, padding)
    return dense(torch.unflatten(images, 0, (x.shape[0], -1)).transpose(1, 2))
