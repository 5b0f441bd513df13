"""Turns the sizes of a group of layers into launches of grouped.cu."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor

from opbuild.cuda.launch import LATE, TensorMap
from opbuild.ops.gpu import gpu_of
from opbuild.ops.pointers import address
from opbuild.ops.spatial.hopper.gemm import filled, steps_of
from opbuild.ops.spatial.hopper.maps import stage_map, weight_map
from opbuild.ops.transformer.hopper.plan import CLUSTER, ROWS, Extent, Plan, group, plan, tiling
from opbuild.ops.transformer.layers import Linear

STREAMS, LAYERS, _FEWEST_STEPS = 3, 9, 4  # As in work.cuh.
_PLAIN, _TANH_GELU, _GATED, _GATED_IN_FLOAT, _NORMED, _ROTATED = range(6)

Stream = dict[int, Linear]
"""Layers that read one input, by their indexes in the call."""
Launch = Callable[[Sequence[Any]], None]


def head_size(layer: Linear) -> int | None:
    if layer.norm is not None:
        return layer.norm.shape[0]
    return None if layer.rotary is None else 2 * layer.rotary.shape[1]


def bind(streams: Sequence[Stream], libraries: dict[int, Any]) -> Launch | None:
    """The launch, or None where cuBLAS wins."""
    layers = [layer for stream in streams for layer in stream.values()]
    weight: Any = layers[0].weight
    dtype, device, depth = weight.dtype, weight.device, weight.shape[1]
    # Past the end of k, TMA reads zeros.
    processors, steps = gpu_of(device).multiprocessors, max(_FEWEST_STEPS, steps_of(depth))
    passed = sum(map(_bytes_after_cublas, layers))
    if (chosen := plan(list(map(_extent, streams)), steps, passed, processors)) is None:
        return None
    argument = _argument(streams, chosen, depth, steps)
    module = libraries[chosen.width][dtype]
    constants, split_jobs = module.constants, chosen.cut * chosen.splits
    blocks = CLUSTER * min(processors // CLUSTER, chosen.whole + split_jobs)
    options = {"shared": constants["kSharedBytes"], "cluster": CLUSTER, "dependent": True}
    grids = [module.grouped_kernel.configure(blocks, constants["kThreads"], **options)]
    if split_jobs:
        blocks = chosen.cut * constants["kSumBlocks"]
        grids.append(module.sum_kernel.configure(blocks, constants["kSumBlock"], dependent=True))
    launches = [grid.bind(device, argument) for grid in grids]
    return partial(_run, launches, _fields(streams), split_jobs * CLUSTER * ROWS * chosen.width)


def _run(
    launches: list[Any], fields: list[tuple[int, str]], sums: int, layers: Sequence[Any]
) -> None:
    scratch = layers[fields[0][0]].x.new_empty(sums, dtype=torch.float32) if sums else None
    addresses = [address(getattr(layers[index], name)) for index, name in fields]
    for launch in launches:
        launch(*addresses, address(scratch))


def _fields(streams: Sequence[Stream]) -> list[tuple[int, str]]:
    """The layer and name of each address that `_argument` leaves open, in the kernel's order."""
    inputs, weights, operands = [], [], []
    for stream in streams:
        index, layer = next(iter(stream.items()))
        inputs += [(index, "x")] if layer.tail is None else [(index, "x"), (index, "tail")]
        for index, layer in stream.items():
            weights.append((index, "weight"))
            epilogue = ("norm", "rotary") if layer.has_heads else ("residual", "gate")
            operands += [(index, name) for name in ("bias", "out", *epilogue)]
    return inputs + weights + operands


def _extent(stream: Stream) -> Extent:
    batch, length, _ = next(iter(stream.values())).x.shape
    return Extent(batch, length, tuple(layer.width for layer in stream.values()))


def _argument(streams: Sequence[Stream], chosen: Plan, depth: int, steps: int) -> dict[str, object]:
    width, end = chosen.width, 0
    inputs, weights, described_streams, described = [], [], [], []
    for stream in streams:
        extent, column = _extent(stream), 0
        for layer in stream.values():
            weights.append(weight_map(layer.x.dtype, layer.width, depth, width // CLUSTER))
            described.append(_describe(layer, column))
            column += ceil(layer.width / width)
        x, tail, tiles = layer.x, layer.tail, tiling(extent, width)
        end += tiles.pairs_of_tiles
        inputs.append([_input_map(x), None if tail is None else _input_map(tail)])
        described_streams.append(
            {
                "last_layer": len(described) - 1,
                "head_steps": steps if tail is None else steps_of(x.shape[2]),
                "batch_rows": tiles.batch_rows,
                "pairs": tiles.rows // 2,
                "columns": tiles.columns,
                "group": group(extent, width, steps),
                "end": end,
            }
        )
    return {
        "inputs": filled(inputs, STREAMS, [None, None]),
        "weights": filled(weights, LAYERS),
        "streams": filled(described_streams, STREAMS),
        "layers": filled(described, LAYERS),
        "partial_sums": LATE,
        "steps": steps,
        "whole": chosen.whole,
        "cut": chosen.cut,
        "splits": chosen.splits,
        "split_steps": chosen.split_steps,
    }


def _bytes_after_cublas(layer: Linear) -> int:
    """What a pass of its own would move, for the epilogue or to put the result in its place."""
    assert layer.out is not None
    passes = (layer.has_epilogue and not layer.gelu) or not layer.out.is_contiguous()
    return passes * (2 + (layer.residual is not None)) * layer.out.nbytes


def _input_map(x: Tensor) -> TensorMap:
    batch, length, depth = x.shape
    # The stride of a dimension of one may be anything, which the driver would refuse.
    token = x.stride(1) if length > 1 else depth
    entry = x.stride(0) if batch > 1 else token
    return stage_map(x.dtype, (depth, length, batch, 1), (token, entry, entry), (ROWS, 1, 1))


def _operand(tensor: Tensor | None, dimensions: Sequence[int | None] = (0, 1)) -> tuple[Any, ...]:
    """`dimensions` are the tensor's own for the batch and the token, where it has them."""
    if tensor is None:
        return LATE, 0, 0
    strides = (0 if d is None or tensor.shape[d] == 1 else tensor.stride(d) for d in dimensions)
    return LATE, *(stride * tensor.element_size() for stride in strides)


def _epilogue(layer: Linear) -> int:
    if layer.has_heads:
        return _NORMED if layer.rotary is None else _ROTATED
    if layer.gate is not None:
        return _GATED_IN_FLOAT if layer.gate.dtype == torch.float32 else _GATED
    return _TANH_GELU if layer.gelu else _PLAIN if layer.residual is None else _GATED


def _describe(layer: Linear, first_column: int) -> dict[str, object]:
    if (head := head_size(layer)) is None:
        term, factor = _operand(layer.residual), _operand(layer.gate)
    else:
        term, factor = _operand(layer.norm, (None, None)), _operand(layer.rotary, (None, 0))
    return {
        "bias": LATE,
        "out": _operand(layer.out),
        "term": term,
        "factor": factor,
        "length": layer.x.shape[1],
        "width": layer.width,
        "first_column": first_column,
        "epilogue": _epilogue(layer),
        "column_mask": -1 if head is None else head - 1,
        "eps": layer.eps,
    }
