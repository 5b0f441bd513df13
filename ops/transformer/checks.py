"""What makes a call of the transformer op valid. Each check returns the call's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild.errors import InputError
from opbuild.ops import overlap
from opbuild.ops.checks import FLOATS, check_dense, shown
from opbuild.ops.transformer.layers import Linear, Norm


class _Tensors:
    """The tensors of one call, which share the device of its first `x`."""

    def __init__(self, op: str, x: Tensor) -> None:
        check_dense("x", x, op)
        self.op, self.dtype, self.device = op, x.dtype, x.device
        self.all: list[Tensor] = []
        if self.dtype not in FLOATS:
            raise self.refusal(f"x must be fp16, bf16 or fp32, and it is {shown(x)}.")

    def refusal(self, message: str) -> InputError:
        return InputError(f"{self.op}: {message}")

    def add(self, name: str, value: Tensor, *dtypes: torch.dtype) -> torch.Size:
        check_dense(name, value, self.op)
        dtypes = dtypes or (self.dtype,)
        if value.dtype not in dtypes or value.device != self.device:
            wanted = " or ".join(map(str, dict.fromkeys(dtypes)))
            raise self.refusal(f"{name} must be {wanted} on {self.device}, not {shown(value)}.")
        self.all.append(value)
        return value.shape

    def ranked(self, name: str, value: Tensor, names: Sequence[str], *dtypes: Any) -> torch.Size:
        if len(shape := self.add(name, value, *dtypes)) != len(names):
            raise self.refusal(f"{name} must be [{', '.join(names)}], not {list(shape)}.")
        return shape

    def exact(self, name: str, value: Tensor | None, shape: tuple[int, ...], *dtypes: Any) -> None:
        if value is not None and self.add(name, value, *dtypes) != shape:
            raise self.refusal(f"{name} must be {list(shape)}, not {list(value.shape)}.")

    def broadcast(self, name: str, value: Tensor | None, shape: tuple[int, ...]) -> None:
        if value is None:
            return
        got, (batch, length, width) = self.add(name, value, self.dtype, torch.float32), shape
        if (
            len(got) != 3
            or got[0] not in (1, batch)
            or got[1] not in (1, length)
            or got[2] != width
        ):
            wanted = f"[{batch} or 1, {length} or 1, {width}]"
            raise self.refusal(f"{name} must be {wanted}, not {list(got)}.")


_ROWS = "batch", "length", "width"


def norms(layers: Sequence[Norm]) -> list[Tensor]:
    if not _has_layers("norms", layers, Norm):
        return []
    seen = _Tensors("norms", layers[0].x)
    for layer in layers:
        shape = seen.ranked("x", layer.x, _ROWS)
        seen.broadcast("scale", layer.scale, shape)
        seen.broadcast("shift", layer.shift, shape)
        seen.exact("weight", layer.weight, (shape[2],), seen.dtype, torch.float32)
        seen.exact("bias", layer.bias, (shape[2],), seen.dtype, torch.float32)
        seen.exact("out", layer.out, shape)
        _check_eps(seen, layer.eps)
    return seen.all


def linears(layers: Sequence[Linear]) -> list[Tensor]:
    if not _has_layers("linears", layers, Linear):
        return []
    seen = _Tensors("linears", layers[0].x)
    for layer in layers:
        shape = _check_product(seen, layer)
        gated = layer.gate is not None or layer.residual is not None
        turned = layer.norm is not None or layer.rotary is not None
        if bool(layer.gelu) + gated + turned > 1:
            raise seen.refusal(
                "a layer has one epilogue: gelu, or gate and residual, or norm and rotary. Apply "
                "the second in another call, as a Linear without a weight."
            )
        seen.broadcast("gate", layer.gate, shape)
        seen.exact("residual", layer.residual, shape)
        seen.exact("out", layer.out, shape)
        if turned:
            _check_heads(seen, layer, shape[1], shape[2])
    return seen.all


def modulations(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any]) -> list[Tensor]:
    seen = _Tensors("modulations", x)
    depth = seen.ranked("x", x, ("batch", "depth"))[1]
    if len(weights) != len(biases):
        raise seen.refusal(f"{len(weights)} weights need as many biases, not {len(biases)}.")
    for weight, bias in zip(weights, biases, strict=True):
        _check_weight(seen, weight, bias, depth)
    return seen.all if len(weights) else []


def outs(op: str, layers: Sequence[Norm | Linear]) -> None:
    """Refuse an `out` that the same launch would read, or write twice."""
    written: dict[int, list[tuple[int, Tensor]]] = {}
    for index, layer in enumerate(layers):
        if (out := layer.out) is None:
            continue
        if not out.is_contiguous() and _folds(out):
            raise InputError(f"{op}: out has elements that share memory. Give it its own.")
        written.setdefault(out.untyped_storage().data_ptr(), []).append((index, out))
    for reader, layer in enumerate(layers if written else ()):
        for name, other in zip(layer._fields, layer, strict=True):
            if not isinstance(other, Tensor):
                continue
            for index, out in written.get(other.untyped_storage().data_ptr(), ()):
                if name == "out" and index <= reader:
                    continue
                if index == reader and _may_replace(layer, name, other, out):
                    continue
                if overlap.in_memory(out, other):
                    raise InputError(
                        f"{op}: the out of layer {index} overlaps another tensor, the {name} of "
                        f"layer {reader}. It may only be its own layer's residual, or its x where "
                        "there is no GEMM. Write elsewhere, or make two calls."
                    )


def _folds(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _may_replace(layer: Norm | Linear, name: str, x: Tensor, out: Tensor) -> bool:
    by_row = name == "residual" or (name == "x" and (type(layer) is Norm or layer.weight is None))
    if not by_row or x is out:
        return by_row
    axes = zip(x.shape, x.stride(), out.stride(), strict=True)
    return x.data_ptr() == out.data_ptr() and all(n == 1 or a == b for n, a, b in axes)


def _has_layers(op: str, layers: Sequence[object], kind: type) -> bool:
    if not isinstance(layers, (list, tuple)) or not all(isinstance(x, kind) for x in layers):
        raise InputError(f"{op}: layers must be a list of op.{kind.__name__}.")
    return len(layers) > 0


def _check_product(seen: _Tensors, layer: Linear) -> tuple[int, int, int]:
    batch, length, depth = seen.ranked("x", layer.x, _ROWS)
    if layer.weight is None:
        if layer.bias is not None or layer.tail is not None:
            raise seen.refusal("a layer with a bias or a tail needs a weight.")
        return batch, length, depth
    if layer.tail is not None:
        shape = seen.ranked("tail", layer.tail, _ROWS)
        if shape[:2] != (batch, length):
            raise seen.refusal(f"tail must be [{batch}, {length}, any], not {list(shape)}.")
        depth += shape[2]
    return batch, length, _check_weight(seen, layer.weight, layer.bias, depth)


def _check_weight(seen: _Tensors, weight: Tensor, bias: Tensor | None, depth: int) -> int:
    width, columns = seen.ranked("weight", weight, ("width", "depth"))
    if columns != depth:
        raise seen.refusal(f"weight must be [any, {depth}], not {list(weight.shape)}.")
    seen.exact("bias", bias, (width,))
    return width


def _check_heads(seen: _Tensors, layer: Linear, length: int, width: int) -> None:
    _check_eps(seen, layer.eps)
    if layer.norm is not None:
        (size,) = seen.ranked("norm", layer.norm, ("size",), seen.dtype, torch.float32)
        if not size or width % size:
            raise seen.refusal(f"a norm of {size} columns does not divide a row of {width}.")
    if layer.rotary is not None:
        shape = seen.ranked("rotary", layer.rotary, ("length", "pairs", "2"), torch.float32)
        if shape[0] != length or shape[2] != 2 or not shape[1] or width % (2 * shape[1]):
            raise seen.refusal(
                f"rotary must be [{length}, head size / 2, 2], for heads that divide a row of "
                f"{width}, not {list(shape)}."
            )


def _check_eps(seen: _Tensors, eps: object) -> None:
    if not isinstance(eps, (float, int)) or not eps >= 0:
        raise seen.refusal(f"eps must be a number from 0 up, and it is {eps!r}.")
