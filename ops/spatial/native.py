"""What the CPU and CUDA kernels share: both export the same functions, built once a dtype."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opbuild.ops.spatial.layout import image, new_image, rows
from opbuild.ops.spatial.reference import ACTIVATIONS, ReferenceKernels

VARIANTS = {
    torch.float16: {"ELEMENT_BITS": 16, "BF16": 0},
    torch.bfloat16: {"ELEMENT_BITS": 16, "BF16": 1},
    torch.float32: {"ELEMENT_BITS": 32, "BF16": 0},
}


class Libraries(dict[torch.dtype, Any]):
    """A builder's kernels by dtype, each built on first use."""

    def __init__(self, build: Callable[..., Any]) -> None:
        super().__init__()
        self._build = build

    def __missing__(self, dtype: torch.dtype) -> Any:
        library = self[dtype] = self._build(**VARIANTS[dtype])
        return library

    def jobs(self, dtype: torch.dtype) -> list[Callable[[], object]]:
        return [] if dtype in self else [partial(self.__getitem__, dtype)]


class NativeKernels(ReferenceKernels):
    """Norms and element-wise work in native code; GEMMs stay with torch's libraries."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self.libraries = Libraries(build)

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        return self.libraries.jobs(dtype)

    def norm_launch(self, x: Tensor, channels: int, groups: int) -> tuple[object, ...] | None:
        """The device's own arguments to `group_norm`; None if its kernel cannot serve the call."""
        return ()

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
        channels = x.size(1) if skip is None else x.size(1) + skip.size(1)
        launch = self.norm_launch(x, channels, groups)
        if launch is None:
            return super().group_norm(x, groups, weight, bias, eps, skip, input_bias, shift, silu)
        out = new_image(x, x.size(0), channels, x.size(2), x.size(3))
        added = rows(weight), rows(bias), rows(input_bias), _shift_rows(shift)
        library = self.libraries[x.dtype]
        library.group_norm(image(x), image(skip), *added, out, groups, eps, silu, *launch)
        return out

    def layer_norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        out = torch.empty_like(x := rows(x))
        self.libraries[x.dtype].layer_norm(x, None, rows(weight), rows(bias), None, out, eps)
        return out

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        total, out = torch.empty_like(x := rows(x)), torch.empty_like(x)
        self.libraries[x.dtype].layer_norm(
            x, rows(residual), rows(weight), rows(bias), total, out, eps
        )
        return total, out

    def activation(self, x: Tensor, name: str) -> Tensor:
        out = x.new_empty((*x.shape[:-1], x.size(-1) // 2) if name == "geglu" else x.shape)
        self.libraries[x.dtype].activation(rows(x), out, ACTIVATIONS.index(name))
        return out

    def bias_add(
        self, x: Tensor, bias: Tensor | None, residual: Tensor | None, residual_bias: Tensor | None
    ) -> Tensor:
        if x.dim() == 4:
            x, residual, out, width = image(x), image(residual), new_image(x, *x.shape), x.size(1)
        else:
            x, residual, out, width = rows(x), rows(residual), x.new_empty(x.shape), x.size(-1)
        self.libraries[x.dtype].bias_add(x, rows(bias), residual, rows(residual_bias), out, width)
        return out

    def upsample_nearest(self, x: Tensor, height: int, width: int) -> Tensor:
        out = new_image(x, x.size(0), x.size(1), height, width)
        self.libraries[x.dtype].upsample_nearest(image(x), out)
        return out


def _shift_rows(shift: Tensor | None) -> Tensor | None:
    """A group norm's shift with aligned rows. It is often some columns of a wider matrix."""
    if shift is None or (
        shift.stride(1) == 1 and not (shift.data_ptr() | 2 * shift.stride(0)) % 16
    ):
        return shift
    return rows(shift)
