"""Launches the kernels of transformer.cu, each for several layers at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opbuild.cuda.launch import LATE
from opbuild.ops.divisor import divisor
from opbuild.ops.gpu import gpu_of
from opbuild.ops.spatial.native import Libraries
from opbuild.ops.transformer.layers import Linear, Norm

# As in rows.cuh.
_HELD = 3
_LAYERS = 4
_MAX_THREADS = 1024
# As in modulate.cuh.
_STAGES = 3
_MAX_NORM_THREADS = 512

_WARP = 32
_THREADS = 128  # Narrow rows share a block of this many.
_STRETCH_THREADS = 256
_RESIDENT_THREADS = 512  # Of the norm's kernel, which needs 128 registers.
_MAX_RUN = 16
_PLANS = 1024

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]
Fields = tuple[tuple[Tensor | None, ...], tuple[object, ...]]
"""A layer as its kernel's struct has it: the operands, of which `x` is first, and the rest."""


def serves(layer: Norm | Linear, width: int) -> bool:
    """Whether there is a kernel for this norm, or this layer's epilogue."""
    batch, length, _ = layer.x.shape
    pack = 16 // layer.x.itemsize
    if width % pack or batch * length >= 2**31 - _THREADS:
        return False
    if isinstance(layer, Norm):
        return width <= _MAX_NORM_THREADS * _HELD * pack
    if not layer.has_heads:
        return True
    sizes = [] if layer.norm is None or len(layer.norm) == width else [len(layer.norm)]
    sizes += [] if layer.rotary is None else [2 * layer.rotary.shape[1]]
    fit = all(size % pack == _WARP * pack % size == 0 for size in sizes)
    return fit and width <= _MAX_THREADS * _HELD * pack


class RowKernels:
    """Takes layers that `serves` accepts, with aligned tensors and an `out`."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self.libraries = Libraries(build)
        self._planned = lru_cache(_PLANS)(self._plan)

    def norms(self, layers: Sequence[Norm]) -> None:
        fields = [((n.x, n.out, n.weight, n.bias, n.scale, n.shift), (n.eps,)) for n in layers]
        self._launch("modulate_kernel", fields)

    def epilogues(self, layers: Sequence[Linear]) -> None:
        heads, others = list[Fields](), list[Fields]()
        for layer in layers:
            x, out, norm, rotary = layer.x, layer.out, layer.norm, layer.rotary
            if norm is None and rotary is None:
                others.append(((x, out, layer.gate, layer.residual), (bool(layer.gelu),)))
                continue
            norm_size = 0 if norm is None else norm.shape[0]
            head_size = 0 if rotary is None else 2 * rotary.shape[1]
            angles = None if rotary is None else rotary.view(1, -1, head_size)
            heads.append(((x, out, norm, angles), (norm_size, head_size, layer.eps)))
        self._launch("rms_rotary_kernel", heads)
        self._launch("pointwise_kernel", others)

    def _launch(self, kernel: str, layers: Sequence[Any]) -> None:
        by_width: dict[int, list[Any]] = {}
        for layer in layers:
            by_width.setdefault(layer[0][0].shape[2], []).append(layer)
        for alike in by_width.values():
            for at in range(0, len(alike), _LAYERS):
                group = alike[at : at + _LAYERS]
                key = tuple([(tuple(map(_layout, tensors)), rest) for tensors, rest in group])
                launch = self._planned(kernel, group[0][0][0].device, key)
                launch(*[x.data_ptr() for tensors, _ in group for x in tensors if x is not None])

    def _plan(self, kernel: str, device: torch.device, layers: tuple[Any, ...]) -> Any:
        (_, _, width), _, dtype = layers[0][0][0]
        warps = -(-width * dtype.itemsize // (16 * _HELD * _WARP))
        stretches = -(-warps * _WARP // _STRETCH_THREADS) if kernel == "pointwise_kernel" else 1
        lanes = -(-warps // stretches) * _WARP
        is_norm = kernel == "modulate_kernel"
        rows = 1 if is_norm else max(1, _THREADS // lanes)
        sequences = [operands[0][0][:2] for operands, _ in layers]
        run = _tokens_in_a_block(sequences, lanes, device) if is_norm else 1
        structs, spans, blocks = list[Any](), list[Any](), 0
        for (operands, rest), (batch, length) in zip(layers, sequences, strict=True):
            runs = -(-length // run)
            structs.append((*map(_operand, operands), *rest, *(length,) * is_norm))
            spans.append((blocks, batch * runs, divisor(runs)))
            blocks += -(-batch * runs // rows)
        shared = 16 * _STAGES * _HELD * lanes * is_norm
        unused = [None] * (_LAYERS - len(layers))
        function = getattr(self.libraries[dtype], kernel)
        configured = function.configure((blocks, stretches), (lanes, rows), shared, dependent=True)
        return configured.bind(device, (structs + unused, spans + unused, width))


def _tokens_in_a_block(sequences: Sequence[Any], lanes: int, device: torch.device) -> int:
    """As many as fill the GPU's last wave, in as few waves as `_MAX_RUN` allows."""
    wave = gpu_of(device).multiprocessors * (_RESIDENT_THREADS // lanes)

    def waves(run: int) -> int:
        return -(-sum(batch * -(-length // run) for batch, length in sequences) // wave)

    return min(range(1, _MAX_RUN + 1), key=waves)


def _layout(x: Tensor | None) -> Layout | None:
    return None if x is None else (x.shape, x.stride(), x.dtype)


def _operand(layout: Layout | None) -> tuple[object, ...] | None:
    if layout is None:
        return None
    shape, strides, dtype = layout
    steps = [strides[i] * dtype.itemsize if len(shape) > 1 and shape[i] > 1 else 0 for i in (0, 1)]
    return LATE, *steps, dtype == torch.float32
