"""Launches the spatial kernels on any NVIDIA GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opbuild.ops.gpu import gpu_of
from opbuild.ops.library import Call
from opbuild.ops.spatial.cuda.launchers import Launchers
from opbuild.ops.spatial.hopper.kernels import HopperGemms
from opbuild.ops.spatial.layout import convolve, image, join, new_image, rows
from opbuild.ops.spatial.native import NativeKernels


class CudaKernels(NativeKernels):
    """On Hopper, in fp16 and bf16, GEMMs go to the wgmma kernel where it can serve them."""

    def __init__(
        self,
        build: Callable[..., Any],
        build_gemm: Callable[..., Any],
        build_reshapes: Callable[..., Any],
    ) -> None:
        super().__init__(partial(Launchers, build))
        self.gemms = HopperGemms(build_gemm, build_reshapes, self._doubled)

    def has_epilogues(self, dtype: torch.dtype, device: torch.device) -> bool:
        return dtype != torch.float32 and gpu_of(device).is_hopper

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        gemms = self.gemms.build_jobs(dtype) if self.has_epilogues(dtype, device) else []
        launchers: Launchers = self.libraries[dtype]
        return gemms + launchers.jobs()

    def timestep_embedding(self, call: Call) -> Tensor:
        # Every build holds this kernel, so take one that exists rather than compile another.
        library = self.libraries[next(iter(self.libraries), torch.float32)]
        out: Tensor = call.timesteps.new_empty(call.timesteps.shape[0], call.width)
        library.timestep_embedding(call.timesteps, out, call.cos_first, call.shift, call.scale)
        return out

    def linear(self, call: Call) -> Tensor:
        ours = self.has_epilogues(call.x.dtype, call.x.device)
        out = self.gemms.linear(call) if ours else NotImplemented
        return super().linear(call) if out is NotImplemented else out

    def linears(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any]) -> list[Tensor]:
        ours = self.has_epilogues(x.dtype, x.device)
        outs = self.gemms.linears(x, weights, biases) if ours else NotImplemented
        return super().linears(x, weights, biases) if outs is NotImplemented else outs

    def conv2d(self, call: Call) -> Tensor:
        ours = self.has_epilogues(call.x.dtype, call.x.device)
        out = self.gemms.conv2d(call) if ours else NotImplemented
        return self._convolve_by_cudnn(call) if out is NotImplemented else out

    def _doubled(self, x: Tensor) -> Tensor:
        out = new_image(x, x.shape[0], x.shape[1], 2 * x.shape[2], 2 * x.shape[3])
        self.libraries[x.dtype].upsample_nearest(image(x), out)
        return out

    def _convolve_by_cudnn(self, call: Call) -> Tensor:
        """torch adds a convolution's bias in a pass of its own; here one pass adds everything."""
        x = self._doubled(call.x) if call.upsample else image(call.x)
        out = convolve(x, call.weight, None, call.stride, call.padding)
        residual, shortcut_bias = call.residual, None
        if call.shortcut is not None:
            head, weight, shortcut_bias, tail = call.shortcut
            residual = convolve(image(join(head, tail)), weight, None, 1, (0, 0))
        if call.bias is not None or residual is not None:
            added = rows(call.bias), image(residual), rows(shortcut_bias)
            self.libraries[out.dtype].bias_add(out, *added, out, out.shape[1])
        return out
