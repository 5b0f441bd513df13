"""cuDNN's convolution between our passes on any NVIDIA GPU, and our own on Hopper."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opbuild.cuda.launch import LATE
from opbuild.ops.divisor import ceil_div, divisor
from opbuild.ops.pointers import address
from opbuild.ops.video import layout
from opbuild.ops.video.hopper import kernels as hopper
from opbuild.ops.video.hopper.tiles import WIDEST
from opbuild.ops.video.staged import Stage, StagedKernels

_THREADS = 256
_LANE_CHANNELS = 32


class CudaKernels(StagedKernels):
    def __init__(self, build: Callable[..., Any], build_convolution: Callable[..., Any]) -> None:
        super().__init__(build)
        self.hopper = hopper.HopperConvolutions(build_convolution)
        self._launch = lru_cache(1024)(self._bind)

    def build_jobs(
        self, dtype: torch.dtype, device: torch.device, outputs: Collection[int]
    ) -> list[Callable[[], object]]:
        jobs = self.hopper.build_jobs(dtype, outputs) if hopper.serves(dtype, device) else []
        return jobs + super().build_jobs(dtype, device, outputs)

    def norms_in_epilogue(self, weight: Tensor) -> bool:
        return weight.shape[0] <= WIDEST and hopper.serves(weight.dtype, weight.device)

    def convolve(self, call: Any) -> layout.Convolved:
        if not hopper.takes(call):
            return super().convolve(call)
        x = call.x
        if call.gamma is not None or call.input_bias is not None:
            x = layout.normed(call)
            self.stage(Stage(call.x, x, call.input_bias, gamma=call.gamma))
        ready = call._replace(x=layout.dense(x) if layout.reach(call) else x)
        if call.next_gamma is None or self.norms_in_epilogue(call.weight):
            return self.hopper.convolve(ready)
        out, _, history = self.hopper.convolve(ready._replace(next_gamma=None, only_normed=False))
        assert out is not None
        return *self._with_norm(call, out), history

    def stage(self, stage: Stage) -> None:
        x, out, bias, residual, gamma, history, kept, *switches = stage
        counts = (0 if each is None else each.shape[2] for each in (history, kept))
        launch = self._launch(x.device, x.dtype, x.shape, x.stride(), out.shape, *counts, *switches)
        launch(*map(address, (x, history, bias, residual, gamma, out, kept)))

    def _bind(
        self,
        device: torch.device,
        dtype: torch.dtype,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        out_shape: tuple[int, ...],
        past: int,
        kept: int,
        silu: bool,
        corners: bool,
    ) -> Any:
        batch, channels, out_frames, out_height, out_width = out_shape
        height, width = (out_shape if corners else shape)[3:]
        lane_bits = min(5, (ceil_div(channels, _LANE_CHANNELS) - 1).bit_length())
        parts = ceil_div(channels, _LANE_CHANNELS << lane_bits)
        grid = parts * ceil_div(out_height * out_width, _THREADS >> lane_bits), out_frames, batch
        frame = height * width * channels
        arguments = {
            "x": (LATE, strides[0], strides[2]),
            "history": (LATE, past * frame, frame),
            **dict.fromkeys(("bias", "residual", "gamma", "out", "kept"), LATE),
            "line_stride": strides[3],
            "pixel_stride": strides[4],
            "frames": shape[2],
            "past": past,
            "lead": out_frames - shape[2],
            "kept_frames": kept,
            "height": height,
            "width": width,
            "out_height": out_height,
            "out_width": divisor(out_width),
            "parts": divisor(parts),
            "channels": channels,
            "lane_bits": lane_bits,
            "corners": corners,
            "silu": silu,
        }
        kernel = self.libraries[dtype].stage_kernel
        return kernel.configure(grid, _THREADS, dependent=True).bind(device, arguments)
