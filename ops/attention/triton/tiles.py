"""Tile sizes, by GPU, dtype and head size.

Hopper's were measured on an H100. Other GPUs get small tiles that fit the 99 KB of shared memory
that the least of them gives a program.
"""

from __future__ import annotations

from typing import NamedTuple

from opbuild.ops.attention.gpu import HOPPER

HALF_HEADS = (32, 48, 64, 80, 96, 128, 160, 192, 256, 512)
POWER_HEADS = (32, 64, 128, 256, 512)


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    tail: int = 0
    """The width of a second loop over the ragged or causal edge; 0 for one loop that does all."""
    values: int = 256
    """The most columns of the result that one program holds."""


def tuned_tile(capability: int, dtype: str, head: int, kind: str) -> Tile:
    """`kind` is "long", "short" (few keys), "few" (few queries) or "masked"."""
    if dtype == "fp32":
        return general_tile(dtype, head)
    if kind == "few":
        return Tile(16, 64 if head <= 128 else 32, 4, 2 if head <= 256 else 1, values=512)
    if capability != HOPPER:
        return Tile(64, 64, 4, 2) if head <= 128 else Tile(64, 32, 4, 2 if head <= 256 else 1)
    if head == 512:
        return Tile(64, 32, 4, 3)
    return Tile(64, 32, 4, 3) if kind == "short" else Tile(64, 64, 4, 2)


def general_tile(dtype: str, head: int) -> Tile:
    if dtype == "fp32":
        return Tile(32, 32, 4, 1) if head <= 128 else Tile(16, 16, 4, 1, values=128)
    return Tile(64, 32, 4, 1) if head <= 128 else Tile(32, 32, 4, 1, values=128)
