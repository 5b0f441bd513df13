"""Turns the sizes of a group of layers into launches of grouped.cu."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.cuda.launch import LATE, TensorMap
from opbuild.ops.gpu import gpu_of
from opbuild.ops.spatial.hopper.gemm import filled, steps_of
from opbuild.ops.spatial.hopper.maps import stage_map, weight_map
from opbuild.ops.transformer.hopper.plan import CLUSTER, ROWS, Extent, group, plan, tiling
from opbuild.ops.transformer.layers import Linear

STREAMS, LAYERS, _FEWEST_STEPS = 3, 9, 4  # As in work.cuh.
_PLAIN, _TANH_GELU, _GATED, _GATED_IN_FLOAT, _NORMED, _ROTATED = range(6)

# An input, its tail or None, and the layers that read them.
Stream = tuple[Tensor, "Tensor | None", list[Linear]]


class Launches(NamedTuple):
    multiply: Any
    add_splits: Any
    partial_sums: int
    """The floats of scratch memory between the two, or 0 where there is no second."""


def head_size(layer: Linear) -> int | None:
    if layer.norm is not None:
        return layer.norm.shape[0]
    return None if layer.rotary is None else 2 * layer.rotary.shape[1]


def bind(streams: Sequence[Stream], libraries: dict[int, Any]) -> Launches | None:
    """The launches, or None where cuBLAS wins.

    They take the inputs, the weights, each layer's four operands, and the scratch.
    """
    x, _, (first, *_) = streams[0]
    assert first.weight is not None
    dtype, device, depth = x.dtype, x.device, first.weight.shape[1]
    extents = [
        Extent(x.shape[0], x.shape[1], tuple(layer.width for layer in layers))
        for x, _, layers in streams
    ]
    # Past the end of k, TMA reads zeros.
    processors, steps = gpu_of(device).multiprocessors, max(_FEWEST_STEPS, steps_of(depth))
    passed = sum(_bytes_after_cublas(layer) for _, _, layers in streams for layer in layers)
    if (chosen := plan(extents, steps, passed, processors)) is None:
        return None
    width, end = chosen.width, 0
    inputs, weights, described_streams, described = [], [], [], list[dict[str, object]]()
    for (x, tail, layers), extent in zip(streams, extents, strict=True):
        tiles, column = tiling(extent, width), 0
        for layer in layers:
            weights.append(weight_map(dtype, layer.width, depth, width // CLUSTER))
            described.append(_describe(layer, column))
            column += ceil(layer.width / width)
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
    argument = {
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
    module = libraries[width][dtype]
    constants, split_jobs = module.constants, chosen.cut * chosen.splits
    multiply = module.grouped_kernel.configure(
        CLUSTER * min(processors // CLUSTER, chosen.whole + split_jobs),
        constants["kThreads"],
        shared=constants["kSharedBytes"],
        cluster=CLUSTER,
        dependent=True,
    )
    add_splits = module.sum_kernel.configure(
        chosen.cut * constants["kSumBlocks"], constants["kSumBlock"], dependent=True
    )
    return Launches(
        multiply.bind(device, argument),
        add_splits.bind(device, argument) if split_jobs else None,
        split_jobs * CLUSTER * ROWS * width,
    )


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
