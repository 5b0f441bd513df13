"""Decides which layers the grouped GEMM takes, and which of them share a launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.ops.gpu import gpu_of
from opbuild.ops.spatial.hopper.maps import PACK
from opbuild.ops.spatial.hopper.plan import BAND, DEPTH
from opbuild.ops.spatial.native import Libraries
from opbuild.ops.transformer.hopper.launch import LAYERS, STREAMS, Launch, Stream, bind, head_size
from opbuild.ops.transformer.hopper.plan import WIDTHS
from opbuild.ops.transformer.layers import Linear

_HEAD_SIZES = (64, 128)
_MAX_STRIDE = 2**29  # The kernel keeps the bytes between tokens in 32 bits.
_MAX_TOKENS = 2**28


class Routes(NamedTuple):
    """What becomes of a call's layers, which it names by their indexes."""

    launches: list[Launch]
    """Each takes the whole list of layers."""
    heads_left: list[int]
    """Those that are multiplied into their `out`, and still need their norm and rotation."""
    declined: list[int]


class GroupedGemms:
    def __init__(self, build: Callable[..., Any]) -> None:
        self.libraries = {width: Libraries(partial(build, TILE_N=width)) for width in WIDTHS}

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        libraries = self.libraries.values() if _applies(dtype, device) else ()
        return [job for each in libraries for job in each.jobs(dtype)]

    def plan(self, layers: Sequence[Linear]) -> Routes:
        """For these layers, and later ones that differ only in the addresses of their storages.

        They are checked, have a `weight` and an `out`, and are aligned to 16 bytes.
        """
        fitting = {index: layer for index, layer in enumerate(layers) if _fits(layer)}
        heads_left = [index for index, layer in fitting.items() if not _heads_fit(layer)]
        for index in heads_left:
            fitting[index] = layers[index]._replace(norm=None, rotary=None)
        launches, taken = [], set[int]()
        for streams in _groups(fitting):
            if (launch := bind(streams, self.libraries)) is not None:
                launches.append(launch)
                taken.update(*streams)
        declined = [index for index in range(len(layers)) if index not in taken]
        return Routes(launches, [index for index in heads_left if index in taken], declined)


def _applies(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype != torch.float32 and gpu_of(device).is_hopper


def _fits(layer: Linear) -> bool:
    x, tail = layer.x, layer.tail
    inputs = [x] if tail is None else [x, tail]
    operands = [each for each in (layer.out, layer.residual, layer.gate) if each is not None]
    return (
        _applies(x.dtype, x.device)
        and layer.width % BAND == 0
        and x.shape[0] * x.shape[1] < _MAX_TOKENS
        and (tail is None or x.shape[2] % DEPTH == 0)
        # TMA cannot repeat a row, as an expanded input asks.
        and all(each.shape[2] % PACK == 0 and 0 not in each.stride() for each in inputs)
        and all(each.shape[1] == 1 or each.stride(1) < _MAX_STRIDE for each in operands)
    )


def _heads_fit(layer: Linear) -> bool:
    head, norm, rotary = head_size(layer), layer.norm, layer.rotary
    return head is None or (
        head in _HEAD_SIZES
        and (norm is None or norm.dtype == layer.x.dtype)
        and (rotary is None or 2 * rotary.shape[1] == head)
    )


def _view(x: Tensor | None) -> Hashable:
    if x is None:
        return None
    return x.untyped_storage().data_ptr(), x.storage_offset(), x.shape, x.stride()


def _groups(layers: dict[int, Linear]) -> Iterator[list[Stream]]:
    """Layers of one depth share a launch, as far as its arguments have room."""
    by_depth: dict[int, dict[Hashable, Stream]] = {}
    for index, layer in layers.items():
        assert layer.weight is not None
        streams = by_depth.setdefault(layer.weight.shape[1], {})
        source, count = (_view(layer.x), _view(layer.tail)), sum(map(len, streams.values()))
        if count == LAYERS or (len(streams) == STREAMS and source not in streams):
            yield list(streams.values())
            streams.clear()
        streams.setdefault(source, {})[index] = layer
    for streams in by_depth.values():
        yield list(streams.values())
