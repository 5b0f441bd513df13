"""Decides which layers the grouped GEMM takes, and which of them share a launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from opbuild.ops.gpu import gpu_of
from opbuild.ops.pointers import address
from opbuild.ops.spatial.hopper.maps import PACK
from opbuild.ops.spatial.hopper.plan import BAND, DEPTH
from opbuild.ops.spatial.native import Libraries
from opbuild.ops.transformer.hopper.launch import LAYERS, STREAMS, Launches, Stream, bind, head_size
from opbuild.ops.transformer.hopper.plan import WIDTHS
from opbuild.ops.transformer.layers import Linear

_HEAD_SIZES = (64, 128)
_MAX_STRIDE = 2**29  # The kernel keeps the bytes between tokens in 32 bits.
_MAX_TOKENS = 2**28
_MAX_BOUND = 1024


def _applies(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype != torch.float32 and gpu_of(device).is_hopper


class GroupedGemms:
    """Its layers are checked, have a `weight` and an `out`, and are aligned to 16 bytes."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self.libraries = {width: Libraries(partial(build, TILE_N=width)) for width in WIDTHS}
        self.bound: dict[tuple[object, ...], Launches | None] = {}

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        libraries = self.libraries.values() if _applies(dtype, device) else ()
        return [job for each in libraries for job in each.jobs(dtype)]

    def takes(self, layer: Linear) -> bool:
        x, tail, norm, rotary = layer.x, layer.tail, layer.norm, layer.rotary
        batch, length, depth = x.shape
        if layer.width % BAND or depth % PACK or batch * length >= _MAX_TOKENS:
            return False
        if not _applies(x.dtype, x.device):
            return False
        if layer.has_heads:
            head = head_size(layer)
            if head not in _HEAD_SIZES or (norm is not None and norm.dtype != x.dtype):
                return False
            if rotary is not None and 2 * rotary.shape[1] != head:
                return False
        if tail is not None and (depth % DEPTH or tail.shape[2] % PACK or 0 in tail.stride()):
            return False
        operands = layer.out, layer.residual, layer.gate
        # TMA cannot repeat a row, as an expanded input asks.
        return 0 not in x.stride() and all(t is None or t.stride(1) < _MAX_STRIDE for t in operands)

    def run(self, layers: Sequence[Linear]) -> list[Linear]:
        """Run layers that it takes, apart from those that cuBLAS runs faster. Return those."""
        declined = [streams for streams in _launches(layers) if not self._launch(streams)]
        return [layer for streams in declined for _, _, each in streams for layer in each]

    def _launch(self, streams: list[Stream]) -> bool:
        first = streams[0][0]
        key: list[object] = [first.dtype, first.device]
        inputs, weights, operands = list[int](), list[int](), list[int]()
        layer: Any
        for x, tail, layers in streams:
            key += x.shape, x.stride(), tail is not None and tail.stride(), len(layers)
            inputs += [x.data_ptr()] if tail is None else [x.data_ptr(), tail.data_ptr()]
            for layer in layers:
                weight, bias, out = layer.weight, layer.bias, layer.out
                by_head = layer.has_heads
                term, factor = (
                    (layer.norm, layer.rotary) if by_head else (layer.residual, layer.gate)
                )
                key += weight.shape, out.stride(), layer.gelu, layer.eps
                key.append(term is not None and (term.shape, term.stride()))
                key.append(factor is not None and (factor.shape, factor.stride(), factor.dtype))
                key.append(by_head)
                weights.append(weight.data_ptr())
                operands += address(bias), out.data_ptr(), address(term), address(factor)
        launches = self.bound.get(signature := tuple(key))
        if launches is None and signature not in self.bound:
            if len(self.bound) >= _MAX_BOUND:
                self.bound.clear()
            launches = self.bound[signature] = bind(streams, self.libraries)
        if launches is None:
            return False
        count = launches.partial_sums
        sums = first.new_empty(count, dtype=torch.float32) if count else None
        addresses = *inputs, *weights, *operands, address(sums)
        launches.multiply(*addresses)
        if count:
            launches.add_splits(*addresses)
        return True


def _launches(layers: Sequence[Any]) -> Iterator[list[Stream]]:
    """Layers of one depth share a launch, as far as its arguments have room."""
    by_depth: dict[int, dict[tuple[int, int], Stream]] = {}
    for layer in layers:
        depth, source = layer.weight.shape[1], (id(layer.x), id(layer.tail))
        streams = by_depth.setdefault(depth, {})
        count = sum([len(each) for _, _, each in streams.values()])
        if count == LAYERS or (len(streams) == STREAMS and source not in streams):
            yield list(streams.values())
            streams.clear()
        streams.setdefault(source, (layer.x, layer.tail, []))[2].append(layer)
    for streams in by_depth.values():
        yield list(streams.values())
