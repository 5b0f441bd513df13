"""How TMA addresses attention's tensors, for the forward and the backward alike."""

from __future__ import annotations

from opbuild.cuda.launch import LATE, TensorMap
from opbuild.ops.attention.protocol import Problem, Strides


def addressable(strides: Strides, rows: int) -> bool:
    """TMA needs adjacent columns, and other steps in multiples of 16 bytes."""
    batch, head, row, column = strides
    steps = batch | head | row
    return column == 1 and steps % 8 == 0 and steps < 2**39 and (row > 0 or rows == 1)


def map_of(
    p: Problem, sizes: tuple[int, int, int], strides: Strides, box: tuple[int, int]
) -> TensorMap:
    """`sizes` are the columns, rows and heads, and `box` the columns and rows of one copy.

    The map of packed sequences has a sequence's end in place of the batch, and counts rows so that
    the sequence's last is the map's last. TMA then clips at the end of each sequence.
    """
    batch_bytes, head_bytes, row_bytes = (2 * stride for stride in strides[:3])
    row_bytes = row_bytes or 16
    last, last_bytes = (sizes[1] + 1, row_bytes) if p.packed else (p.batch, batch_bytes)
    steps = row_bytes, head_bytes, last_bytes
    return TensorMap(
        LATE, p.dtype, (*sizes, last), steps, (*box, 1, 1), swizzle=2 * box[0], promotion=128
    )


def lead(p: Problem, tensor_map: TensorMap) -> int:
    """How many bytes before its tensor a map starts."""
    return tensor_map.sizes[1] * tensor_map.strides[0] if p.packed else 0
