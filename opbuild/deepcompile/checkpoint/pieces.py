"""Shows `torch.distributed.checkpoint` a flat shard as boxes of the whole tensor.

A checkpoint so holds tensors in their own shapes, whatever the number of ranks that wrote it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from opbuild import _torch
from opbuild.deepcompile.sharding.params import Param, local

Shape = tuple[int, ...]


def boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Offsets and sizes of the boxes that cover a shape's elements `start` to `stop`, in order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, inner)
        if column == 0 and (rows := (stop - start) // inner):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * inner
        else:
            end = min(inner, column + stop - start)
            for offsets, sizes in boxes(shape[1:], column, end):
                yield (row, *offsets), (1, *sizes)
            start += end - column


class Pieces(Tensor):
    """Has the whole tensor's shape and no data. Its methods are those that the planners ask for."""

    __torch_function__ = _torch.disabled_torch_function
    parts: dict[torch.Size, Tensor]

    @staticmethod
    def of(shard: Tensor, param: Param) -> Pieces:
        """From a parameter's shard, or from optimizer state that is laid out like it."""
        flat, shape = local(shard.detach()).view(-1), param.shape
        pieces = torch.empty((), dtype=flat.dtype, device="cpu").expand(shape).as_subclass(Pieces)
        pieces.parts = {}
        used = 0
        for offsets, sizes in boxes(shape, *param.span):
            count = math.prod(sizes)
            pieces.parts[torch.Size(offsets)] = flat[used : used + count].view(sizes)
            used += count
        return pieces

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offsets, part.shape) for offsets, part in self.parts.items()]

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return self.parts[torch.Size(index.offset or ())]
