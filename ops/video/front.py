"""The video op's methods. Each body is the reference, which runs where no kernel does."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from opbuild.ops.checks import FLOATS
from opbuild.ops.library import Op, operator
from opbuild.ops.video import checks, layout
from opbuild.ops.video.staged import Kernels


class Video(Op[Kernels]):
    """The layers of causal video VAEs, for inference in fp16, bf16 and fp32.

    Videos are `[B, C, T, H, W]` and come back channels-last. Inputs may have any strides.
    """

    def build_jobs(
        self, dtype: torch.dtype, device: torch.device, outputs: Collection[int] = ()
    ) -> list[Callable[[], object]]:
        """The builds for videos of every size, and convolutions with these numbers of outputs."""
        return self.kernels.build_jobs(dtype, device, outputs) if dtype in FLOATS else []

    def norms_in_epilogue(self, weight: Tensor) -> bool:
        """Whether `next_gamma` is free with this weight. If not, prefer the next `gamma`."""
        return self.kernels.norms_in_epilogue(weight)

    @operator("video_rms_norm", check=checks.rms_norm, fake=layout.normed)
    def rms_norm(self, x: Tensor, gamma: Tensor, *, silu: bool = False) -> Tensor:
        """Each pixel over its channels' root mean square, times `gamma`, then SiLU if asked."""
        y = F.normalize(x.float(), dim=1) * math.sqrt(x.shape[1]) * gamma[:, None, None, None]
        return layout.copied((F.silu(y) if silu else y).to(x.dtype))

    @operator("video_conv3d", check=checks.conv3d, fake=layout.convolved)
    def conv3d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        history: Tensor | None = None,
        input_bias: Tensor | None = None,
        gamma: Tensor | None = None,
        upsample: bool = False,
        stride: int = 1,
        time_stride: int = 1,
        residual: Tensor | None = None,
        next_gamma: Tensor | None = None,
        only_normed: bool = False,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """A causal convolution of some more frames: the result, its norm, and the next history.

        The input is `x + input_bias`, after an RMS norm and SiLU if there is a `gamma`, and doubled
        by nearest neighbours if `upsample`. Before it come `history` and then zeros. Zeros around
        it make the result `1 / stride` of its size. With `next_gamma`, the second result is the
        first after an RMS norm and SiLU, and `only_normed` then saves writing the first.
        """
        x = x if input_bias is None else x + input_bias[:, None, None, None]
        x = x if gamma is None else self.rms_norm(x, gamma, silu=True)
        x = x.repeat_interleave(2, 3).repeat_interleave(2, 4) if upsample else x
        joined = x if history is None else torch.cat((history, x), 2)
        reach, border = weight.shape[2] - time_stride, weight.shape[3] - stride
        zeros = (border // 2, border - border // 2) * 2 + (reach + x.shape[2] - joined.shape[2], 0)
        out = F.conv3d(F.pad(joined, zeros), weight, bias, (time_stride, stride, stride))
        out = layout.copied(out if residual is None else out + residual)
        return (
            None if only_normed else out,
            None if next_gamma is None else self.rms_norm(out, next_gamma, silu=True),
            layout.copied(joined[:, :, -reach:]) if reach else None,
        )
