"""Tile sizes, by GPU, kernel, dtype and head size.

Hopper's come from sweeps on that GPU. The others come from sweeps of the code for 8.0 on Hopper,
and fit the 99 KB of shared memory that the least of those GPUs gives a program.

A head that is the sum of two powers of two must have at least two stages and aligned rows.
Otherwise its tiles of two widths take turns at one address, which ptxas 12.8 gets wrong on Hopper.
"""

from __future__ import annotations

from typing import NamedTuple

from opbuild.ops.gpu import HOPPER


class Tile(NamedTuple):
    """kernels/build.py explains the fields that are not Triton's own."""

    block_m: int
    block_n: int
    warps: int
    stages: int
    tail: int = 0
    columns: int = 256
    part: int = 512
    chunk: int = 0
    registers: int = 0
    """A cap for each thread, where that lets one more program share a multiprocessor."""
    apart: int = 0
    """1 where dk and dv have programs of their own."""


# A table gives the tile for each head size up to a key.
Table = dict[int, Tile]


def _each(tile: Tile, *heads: int) -> Table:
    return dict.fromkeys(heads, tile)


_USUAL = Tile(64, 64, 4, 3, tail=32)
_SHORT = Tile(64, 32, 4, 3, tail=16)
_SMALL = Tile(64, 32, 4, 2)
_TINY = Tile(64, 16, 4, 2)
_LARGE = Tile(128, 64, 8, 3, tail=32)
_CHUNKED = Tile(64, 64, 4, 2, columns=128, chunk=64)
_IN_MEMORY = Tile(64, 64, 4, 3, columns=0, part=32, chunk=32)
# Without wgmma each warp reads the whole of a tile of keys, so it pays to give a warp 32 rows.
_TALL, _TALL_NARROW = Tile(128, 64, 4, 3, tail=32), Tile(128, 32, 4, 3, tail=32)
_DECODING = Tile(16, 64, 4, 3, tail=64)

_FORWARD: dict[str, Table] = {
    "long": _each(_TALL, 32, 48, 64)
    | _each(_TALL_NARROW, 80, 96, 128)
    | {160: _SMALL, 192: _SMALL, 256: _SMALL, 512: _CHUNKED},
    "short": _each(_USUAL, 32, 48, 64, 80, 96)
    | {128: _SHORT, 160: _SMALL, 256: _SMALL, 512: _CHUNKED},
    "masked": _each(_SMALL, 32, 64, 128, 256) | {512: _CHUNKED},
    "few": _each(_DECODING, 64, 128)
    | {256: Tile(16, 32, 4, 2), 512: Tile(16, 32, 4, 2, columns=512)},
    "unaligned": _each(_SMALL, 32, 64, 128) | {512: _CHUNKED},
    "fp32": {
        32: _SMALL,
        64: _SMALL,
        128: Tile(64, 32, 4, 2, columns=128, chunk=32),
        512: _IN_MEMORY,
    },
    "general": {64: Tile(64, 16, 4, 1), 512: Tile(64, 32, 4, 1, columns=128, chunk=32)},
}
GENERAL_HEADS = tuple(_FORWARD["general"])

# At head size 40, 32 + 16 columns lose to 64 on Hopper: the exponentials are the limit.
_HOPPER_FORWARD: dict[str, Table] = _FORWARD | {
    "long": {32: _USUAL, 64: _USUAL._replace(registers=128), 160: _USUAL}
    | _each(_LARGE._replace(registers=128), 80, 96)
    | {128: Tile(128, 128, 8, 3, tail=32), 192: _LARGE}
    | {256: Tile(128, 64, 8, 2, tail=32), 512: Tile(128, 32, 8, 2)},
    "short": _each(_SHORT, 32, 64, 80, 96, 128, 192) | {160: _USUAL, 256: _SMALL, 512: _SMALL},
    "masked": _each(_USUAL, 32, 64, 80)
    | {128: _USUAL._replace(stages=2), 160: _SHORT, 256: _SMALL, 512: _SMALL},
    "fp32": _each(_SMALL, 32, 64, 128)
    | {512: _IN_MEMORY._replace(block_m=128, block_n=128, warps=8)},
    "fp32 short": _each(_SMALL, 32, 64, 128) | {512: _IN_MEMORY},
}

_WIDE = Tile(64, 32, 4, 2, columns=128, chunk=64, apart=1)
_PLAIN = {32: _SMALL, 64: _SMALL, 128: _SMALL, 512: _WIDE}
_QUERIES: dict[str, Table] = {
    "long": _each(_TALL, 32, 48, 64)
    | _each(_TALL_NARROW, 80, 96, 128)
    | {160: _SMALL, 192: _SMALL, 256: _TINY, 512: _WIDE},
    "masked": _PLAIN,
    "unaligned": _PLAIN,
    "fp32": {32: _SMALL, 64: _SMALL, 512: _IN_MEMORY},
    "general": {512: Tile(64, 16, 4, 1, columns=64, chunk=32, apart=1)},
}
_KEYS: dict[str, Table] = _QUERIES | {
    "long": _each(_TALL_NARROW, 32, 48, 64)
    | _each(Tile(64, 64, 4, 2, tail=32), 80, 96, 128)
    | _each(_SMALL._replace(apart=1), 160, 192)
    | {256: _TINY._replace(apart=1), 512: _WIDE},
}

_HOPPER_WIDE = _each(Tile(128, 32, 8, 3, tail=32, apart=1), 160, 192, 256)
_HOPPER_WIDEST = {512: Tile(128, 32, 8, 3, chunk=64, apart=1)}
_HOPPER_BACKWARD: dict[str, Table] = _QUERIES | {
    "long": _each(_USUAL, 32, 48, 64) | _each(_LARGE, 80, 96, 128) | _HOPPER_WIDE | _HOPPER_WIDEST,
    "masked": _each(_USUAL._replace(stages=2), 32, 64)
    | {128: _LARGE._replace(stages=2), 256: Tile(128, 32, 8, 2, apart=1)}
    | _HOPPER_WIDEST,
}
_BIAS = {512: Tile(64, 64, 4, 2, chunk=32)}


def tile_for(capability: int, kernel: str, dtype: str, kind: str, size: int) -> tuple[int, Tile]:
    """The head size of the variant that takes `size`, and its tile.

    `kind` is "long", "masked", "unaligned" or "general" or, for the forward alone, "short" (few
    keys) or "few" (few queries).
    """
    if kernel in ("queries", "keys"):
        others = _QUERIES if kernel == "queries" else _KEYS
        tables = _HOPPER_BACKWARD if capability == HOPPER else others
    else:
        tables = _HOPPER_FORWARD if capability == HOPPER else _FORWARD
    if dtype == "fp32" and kind != "general":
        kind = "fp32 short" if kind in ("short", "few") and "fp32 short" in tables else "fp32"
    table = _BIAS if kernel == "bias" else tables[kind]
    head = min(head for head in table if head >= size)
    tile = table[head]._replace(apart=table[head].apart * (kernel == "keys"))
    # On 10.x and 11.x, 64 rows put fp32's six GEMMs in tensor memory, and overflow it.
    return head, tile._replace(block_m=32) if dtype == "fp32" and capability // 10 in (
        10,
        11,
    ) else tile
