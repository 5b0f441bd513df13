"""Which tile serves a convolution."""

from __future__ import annotations

from typing import NamedTuple

from opbuild.ops.divisor import ceil_div


class Tile(NamedTuple):
    """A warpgroup's share: 8 lines of `8 * slices` pixels, by `outputs`."""

    outputs: int
    slices: int


# Each has as many pixels as the registers hold, which spreads the weights' traffic.
LARGE = (Tile(32, 4), Tile(96, 4), Tile(128, 3), Tile(160, 2), Tile(192, 2), Tile(256, 1))
SMALL = Tile(96, 2)
TILES = (*LARGE, SMALL)
WIDEST = LARGE[-1].outputs

_STEP_OVERHEAD = 24  # In outputs of one slice.


def large_tile(outputs: int) -> Tile:
    """The narrowest that holds all outputs; or else the one that wastes the fewest."""
    whole = next((tile for tile in LARGE if tile.outputs >= outputs), None)
    return whole or min(
        LARGE[1:],
        key=lambda tile: (-outputs % tile.outputs, -tile.slices * tile.outputs, tile.slices),
    )


def tiles_for(outputs: int) -> tuple[Tile, ...]:
    """All that a convolution may use, at any size."""
    return (large_tile(outputs), SMALL) if outputs > WIDEST else (large_tile(outputs),)


def pairs(tile: Tile, height: int, width: int) -> int:
    """How many blocks cover a frame, each with two warpgroups."""
    return ceil_div(ceil_div(height, 8) * ceil_div(width, 8 * tile.slices), 2)


def choose(outputs: int, frames: int, height: int, width: int, processors: int) -> Tile:
    """The tile with which the last wave of blocks ends first."""

    def cost(tile: Tile) -> int:
        blocks = frames * pairs(tile, height, width) * ceil_div(outputs, tile.outputs)
        return ceil_div(blocks, processors) * (tile.slices * tile.outputs + _STEP_OVERHEAD)

    return min(tiles_for(outputs), key=cost)
