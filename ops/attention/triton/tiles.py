"""Tile sizes, by GPU, dtype and head size.

Hopper's come from a sweep on that GPU. Other GPUs get tiles that fit the 99 KB of shared memory
that the least of them gives a program.

A head that is the sum of two powers of two must have at least two stages and aligned rows.
Otherwise its tiles of two widths take turns at one address, which ptxas 12.8 gets wrong on Hopper.
"""

from __future__ import annotations

from typing import NamedTuple

from opbuild.ops.gpu import HOPPER


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    tail: int = 0
    """The width of a second loop over the ragged or causal edge; 0 for one loop that does all."""
    values: int = 256
    """The most columns of the result that one program holds."""
    chunk: int = 0
    """How many columns of q and k to multiply at a time; 0 for all."""
    registers: int = 0
    """A cap for each thread, where that lets one more program share a multiprocessor."""


# A table gives the tile for each head size up to a key.
Table = dict[int, Tile]

_USUAL = Tile(64, 64, 4, 3, tail=32)
_SHORT = Tile(64, 32, 4, 3, tail=16)
_SMALL = Tile(64, 32, 4, 2)
_CAPPED = Tile(128, 64, 8, 3, tail=32, registers=128)
_CHUNKED = Tile(64, 64, 4, 2, values=128, chunk=64)

# At head size 40, 32 + 16 columns lose to 64 on Hopper: the exponentials are the limit.
_HOPPER: dict[str, Table] = {
    "long": {
        32: _USUAL,
        64: _USUAL,
        80: _CAPPED,
        96: _CAPPED,
        128: Tile(128, 128, 8, 3, tail=32),
        160: _USUAL,
        192: Tile(128, 64, 8, 3, tail=32),
        256: Tile(128, 64, 8, 2, tail=32),
        512: Tile(128, 32, 8, 2),
    },
    "short": {
        **dict.fromkeys((32, 64, 80, 96, 128), _SHORT),
        160: _USUAL,
        192: _SHORT,
        256: _SMALL,
        512: _SMALL,
    },
    "masked": {**dict.fromkeys((32, 64, 80, 128), _USUAL), 160: _SHORT, 256: _SMALL, 512: _SMALL},
}
_OTHER: Table = {
    **dict.fromkeys((32, 48, 64, 80, 96), _USUAL),
    128: Tile(64, 32, 4, 3, tail=32),
    160: _SMALL,
    256: _SMALL,
    512: _CHUNKED,
}
_OTHER_MASKED: Table = {**dict.fromkeys((32, 64, 128, 256), _SMALL), 512: _CHUNKED}
_FEW: Table = {
    64: Tile(16, 64, 4, 3),
    128: Tile(16, 64, 4, 3),
    256: Tile(16, 32, 4, 2),
    512: Tile(16, 32, 4, 2, values=512),
}
_UNALIGNED: Table = {32: _SMALL, 64: _SMALL, 128: _SMALL, 512: _CHUNKED}
_FP32: Table = {32: _SMALL, 64: _SMALL, 512: Tile(64, 32, 4, 2, values=128, chunk=32)}
_HOPPER_FP32: Table = {**_FP32, 128: _SMALL, 512: Tile(128, 64, 8, 3, values=128, chunk=32)}
_GENERAL: Table = {
    64: Tile(64, 16, 4, 1),
    512: Tile(64, 32, 4, 1, values=128, chunk=32),
}
GENERAL_HEADS = tuple(_GENERAL)


def tuned_tile(capability: int, dtype: str, size: int, kind: str) -> tuple[int, Tile]:
    """The variant's head size, and its tile.

    `kind` is "long", "short" (few keys), "few" (few queries), "masked" or "unaligned".
    """
    if dtype == "fp32":
        head, tile = _look_up(_HOPPER_FP32 if capability == HOPPER else _FP32, size)
        return head, _for_fp32(capability, tile)
    if kind in ("few", "unaligned"):
        return _look_up(_FEW if kind == "few" else _UNALIGNED, size)
    if capability == HOPPER:
        return _look_up(_HOPPER[kind], size)
    return _look_up(_OTHER_MASKED if kind == "masked" else _OTHER, size)


def general_tile(capability: int, dtype: str, size: int) -> tuple[int, Tile]:
    head, tile = _look_up(_GENERAL, size)
    return head, _for_fp32(capability, tile) if dtype == "fp32" else tile


def _for_fp32(capability: int, tile: Tile) -> Tile:
    """On 10.x and 11.x, 64 rows put fp32's six GEMMs in tensor memory, and overflow it."""
    return tile._replace(block_m=32) if capability // 10 in (10, 11) else tile


def _look_up(table: Table, size: int) -> tuple[int, Tile]:
    head = min(head for head in table if head >= size)
    return head, table[head]
