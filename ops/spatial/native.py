"""What the CPU and CUDA kernels share: both have the same functions for each dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opbuild import _torch
from opbuild.ops.library import Call
from opbuild.ops.spatial import layout
from opbuild.ops.spatial.layout import ACTIVATIONS, image, rows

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


class Kernels:
    """The portable back end. Others add methods of the front's names, which take a `Call`."""

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        return []

    def has_epilogues(self, dtype: torch.dtype, device: torch.device) -> bool:
        return False

    def linears(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any]) -> list[Tensor]:
        with _torch.without_autocast():
            return [F.linear(x, w, b).contiguous() for w, b in zip(weights, biases, strict=True)]


class NativeKernels(Kernels):
    """Norms and element-wise work in native code; GEMMs stay with torch's libraries."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self.libraries = Libraries(build)

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        return self.libraries.jobs(dtype)

    def group_norm(self, call: Call) -> Any:
        x, out = image(call.x), layout.normed(call)
        added = rows(call.weight), rows(call.bias), rows(call.input_bias), _shift_rows(call.shift)
        options = call.groups, call.eps, call.silu
        done = self.libraries[x.dtype].group_norm(x, image(call.skip), *added, out, *options)
        return NotImplemented if done is False else out

    def layer_norm(self, call: Call) -> Any:
        x, weight, bias = rows(call.x), rows(call.weight), rows(call.bias)
        return self.libraries[x.dtype].layer_norm(x, None, weight, bias, call.eps)[1]

    def add_layer_norm(self, call: Call) -> Any:
        x, weight, bias = rows(call.x), rows(call.weight), rows(call.bias)
        return self.libraries[x.dtype].layer_norm(x, rows(call.residual), weight, bias, call.eps)

    def activation(self, call: Call) -> Tensor:
        return self._activate(rows(call.x), call.name)

    def linear(self, call: Call) -> Tensor:
        out = rows(F.linear(call.x, call.weight, call.bias))
        if call.activation is not None:
            return self._activate(out, call.activation)
        return out if call.residual is None else out.add_(call.residual)

    def _activate(self, x: Tensor, name: str) -> Tensor:
        out = layout.activated(x, x.shape[-1], name)
        self.libraries[x.dtype].activation(x, out, ACTIVATIONS.index(name))
        return out

    def bias_add(self, call: Call) -> Tensor:
        dense, axis = (image, 1) if call.x.dim() == 4 else (rows, -1)
        out = torch.empty_like(x := dense(call.x))
        added = rows(call.bias), dense(call.residual), rows(call.residual_bias)
        self.libraries[x.dtype].bias_add(x, *added, out, x.shape[axis])
        return out

    def upsample_nearest(self, call: Call) -> Tensor:
        out = layout.resampled(call)
        self.libraries[out.dtype].upsample_nearest(image(call.x), out)
        return out


def _shift_rows(shift: Tensor | None) -> Tensor | None:
    """A group norm's shift with aligned rows. It is often some columns of a wider matrix."""
    if shift is None or (
        (strides := shift.stride())[1] == 1 and not (shift.data_ptr() | 2 * strides[0]) % 16
    ):
        return shift
    return rows(shift)
