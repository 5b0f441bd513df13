"""How TMA addresses attention's tensors, for the forward and the backward alike."""

from __future__ import annotations

from opbuild.cuda.launch import LATE, TensorMap
from opbuild.ops.attention.protocol import Problem, Strides

_PACKED_ROWS = 2**30  # As in tensor_maps.cuh.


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
    the sequence's last is the map's last. TMA then clips at the end of each sequence. A fifth
    coordinate, always the same, takes the map's length off again, modulo 2^64. Starting the map
    that much before the tensor would not do: TMA can fault on a base that it never reads.
    """
    columns, rows, heads = sizes
    batch_bytes, head_bytes, row_bytes = (2 * stride for stride in strides[:3])
    row_bytes = row_bytes or 16
    shape, steps = [*sizes, p.batch], [row_bytes, head_bytes, batch_bytes]
    if p.packed:
        shape = [columns, _PACKED_ROWS, heads, rows + 1, _PACKED_ROWS + 1]
        steps = [row_bytes, head_bytes, row_bytes, -row_bytes % (2**64 // _PACKED_ROWS)]
    whole_box = (*box, 1, 1, 1)[: len(shape)]
    return TensorMap(LATE, p.dtype, shape, steps, whole_box, swizzle=2 * box[0], promotion=128)
