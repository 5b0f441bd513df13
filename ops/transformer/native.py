"""What the CPU and CUDA back ends share: GEMMs by torch's libraries, then one pass for the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.ops.transformer import layers as reference
from opbuild.ops.transformer.front import Kernels
from opbuild.ops.transformer.layers import Linear, Norm

Layer = TypeVar("Layer", Norm, Linear)

# From here, a GEMM for each sequence fills a GPU, and beats copying the sequences together.
_LONG_SEQUENCE = 2048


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

    def run_gemms(self, layers: list[Linear]) -> list[Linear]:
        """Multiply, and return what is left to do as layers without weights."""
        return [left for layer in layers if (left := multiply(layer)) is not None]

    def norms(self, norms: Sequence[Norm]) -> list[Tensor]:
        outs, ready = self._prepare(norms, reference.normalised)
        self.run_norms(ready)
        return _collected(norms, outs)

    def linears(self, linears: Sequence[Linear]) -> list[Tensor]:
        outs, ready = self._prepare(linears, reference.projected)
        left = self.run_gemms([layer for layer in ready if layer.weight is not None])
        self.run_epilogues(left + [layer for layer in ready if layer.weight is None])
        return _collected(linears, outs)

    def _prepare(self, layers: Sequence[Layer], otherwise: Any) -> tuple[list[Tensor], list[Layer]]:
        """Where each result will lie, and the layers that the kernels must still run."""
        outs, ready = [], []
        for layer in layers:
            x, out, width = layer.x, layer.out, layer.width
            if not self.serves(layer, width):
                outs.append(otherwise(layer))
                continue
            if out is None or not is_aligned(out):
                out = x.new_empty(x.shape[0], x.shape[1], width)
            inputs = [_aligned(each) if isinstance(each, Tensor) else each for each in layer[:-1]]
            if isinstance(layer, Linear):
                for at in _DENSE:
                    inputs[at] = None if inputs[at] is None else inputs[at].contiguous()
            outs.append(out)
            ready.append(layer._make((*inputs, out)))
        return outs, ready


_DENSE = [Linear._fields.index(name) for name in ("weight", "rotary")]


def is_aligned(x: Tensor) -> bool:
    """Whether each row is dense and starts at a multiple of 16 bytes."""
    if x.is_contiguous():
        return not x.data_ptr() % 16
    strides = x.stride()
    outer = strides[0] | strides[-2] if len(strides) > 1 else 0
    return strides[-1] == 1 and not (x.data_ptr() | outer * x.itemsize) % 16


def _aligned(x: Tensor) -> Tensor:
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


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
