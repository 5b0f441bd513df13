"""What the CPU and CUDA back ends share: GEMMs by torch's libraries, then one pass for the rest."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.ops.transformer.kernels import Kernels, Plan
from opbuild.ops.transformer.layers import Linear, Norm, reference

Gemms = Callable[[list[Linear]], list[Linear]]

# From here, a GEMM for each sequence fills a GPU, and beats copying the sequences together.
_LONG_SEQUENCE = 2048


class _Step(NamedTuple):
    """How a layer is made ready for the kernels."""

    copied: list[str]
    new_shape: tuple[int, ...] | None
    """Of a result that has no usable `out`."""


class NativeKernels(Kernels, ABC):
    """The abstract methods get layers whose tensors have aligned rows, and which have an `out`."""

    @abstractmethod
    def serves(self, layer: Norm | Linear, width: int) -> bool:
        """Whether there is a kernel for this norm, or this layer's epilogue."""

    @abstractmethod
    def run_norms(self, layers: list[Norm]) -> None: ...

    @abstractmethod
    def run_epilogues(self, layers: list[Linear]) -> None:
        """Layers without weights."""

    def plan_gemms(self) -> Gemms:
        """What multiplies one call's layers, and returns what is left as layers without weights."""
        return lambda layers: [left for each in layers if (left := multiply(each)) is not None]

    def plan(self, layers: Sequence[Norm | Linear]) -> Plan:
        return partial(self._run, [self._step(layer) for layer in layers], self.plan_gemms())

    def _step(self, layer: Norm | Linear) -> _Step | None:
        if not self.serves(layer, width := layer.width):
            return None
        inputs = zip(layer._fields[:-1], layer, strict=False)
        copied = [name for name, x in inputs if isinstance(x, Tensor) and not _is_usable(name, x)]
        has_out = layer.out is not None and _is_usable("out", layer.out)
        return _Step(copied, None if has_out else (*layer.x.shape[:2], width))

    def _run(self, steps: list[_Step | None], gemms: Gemms, layers: Sequence[Any]) -> list[Tensor]:
        outs, ready = [], []
        for layer, step in zip(layers, steps, strict=True):
            if step is None:
                outs.append(reference(layer))
                continue
            for name in step.copied:
                dense = getattr(layer, name).clone(memory_format=torch.contiguous_format)
                layer = layer._replace(**{name: dense})
            if step.new_shape is not None:
                layer = layer._make((*layer[:-1], layer.x.new_empty(step.new_shape)))
            outs.append(layer.out)
            ready.append(layer)
        if isinstance(layers[0], Norm):
            self.run_norms(ready)
        else:
            left = gemms([layer for layer in ready if layer.weight is not None])
            if left := left + [layer for layer in ready if layer.weight is None]:
                self.run_epilogues(left)
        return _collected(layers, outs)


def _is_usable(name: str, x: Tensor) -> bool:
    """Whether each row is dense and starts at a multiple of 16 bytes."""
    if x.is_contiguous():
        return not x.data_ptr() % 16
    *outer, inner = x.stride()
    starts = x.data_ptr(), *(stride * x.itemsize for stride in outer)
    return name not in ("weight", "rotary") and inner == 1 and math.gcd(16, *starts) == 16


def _collected(layers: Sequence[Norm | Linear], outs: list[Tensor]) -> list[Tensor]:
    for index, layer in enumerate(layers):
        if layer.out is outs[index]:
            _torch.increment_version((layer.out,))
        elif layer.out is not None:
            outs[index] = layer.out.copy_(outs[index])
    return outs


def multiply(layer: Linear, addmm_gelu: Any = None) -> Linear | None:
    """A layer's GEMM by torch, and what is then left to do.

    `addmm_gelu` is a `torch.addmm` that applies the GELU as well, where the library has one.
    """
    x, weight, bias, tail, out = layer.x, layer.weight, layer.bias, layer.tail, layer.out
    assert weight is not None and out is not None
    batch, length, depth = x.shape
    apart = batch > 1 and length >= _LONG_SEQUENCE
    direct = out[0].is_contiguous() if apart else out.is_contiguous()
    if not direct or (layer.residual is not None and layer.residual.data_ptr() == out.data_ptr()):
        out = torch.empty_like(out, memory_format=torch.contiguous_format)
    apart = apart and not all(_is_matrix(each) for each in (x, tail, out) if each is not None)
    fused = layer.gelu and addmm_gelu is not None and bias is not None and tail is None
    columns = weight.t()
    for index in range(batch) if apart else (...,):
        rows, result = _matrix(x, index), _matrix(out, index)
        head = columns if tail is None else columns[:depth]
        if bias is None:
            torch.mm(rows, head, out=result)
        else:
            (addmm_gelu if fused else torch.addmm)(bias, rows, head, out=result)
        if tail is not None:
            result.addmm_(_matrix(tail, index), columns[depth:])
    left = layer._replace(x=out, weight=None, bias=None, tail=None, gelu=layer.gelu and not fused)
    return left if left.has_epilogue or out is not layer.out else None


def _is_matrix(x: Tensor) -> bool:
    return x.stride(0) == x.shape[1] * x.stride(1)


def _matrix(x: Tensor, index: Any) -> Tensor:
    return x.flatten(0, 1) if index is ... else x[index]
