"""Launches the CPU kernels."""

from __future__ import annotations

from torch import Tensor

from opbuild.ops.spatial.layout import image, new_image, rows
from opbuild.ops.spatial.native import NativeKernels, shift_rows


class CpuKernels(NativeKernels):
    def group_norm(
        self,
        x: Tensor,
        groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        skip: Tensor | None,
        input_bias: Tensor | None,
        shift: Tensor | None,
        silu: bool,
    ) -> Tensor:
        images, channels, height, width = x.shape
        out = new_image(x, images, channels + (0 if skip is None else skip.size(1)), height, width)
        inputs = (
            image(x),
            image(skip),
            rows(weight),
            rows(bias),
            rows(input_bias),
            shift_rows(shift),
        )
        self.libraries[x.dtype].group_norm(*inputs, out, groups, eps, silu)
        return out
