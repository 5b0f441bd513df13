"""Chooses a product's tile, box and split of k, from a model of its running time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

FEW_LAYERS, MANY_LAYERS = 3, 24  # As in product.cu.
DEPTH = 64
BAND = 32


class Tile(NamedTuple):
    pixels: int
    outputs: int
    turns: bool = False
    """Whether each warpgroup has a tile of its own."""

    @property
    def sums(self) -> int:
        """Accumulators in one thread."""
        return self.pixels * self.outputs // (128 if self.turns else 256)


# In the order of run_tile in product.cu.
TILES = (
    Tile(128, 32),
    Tile(128, 160),
    Tile(128, 64),
    Tile(128, 96),
    Tile(128, 128),
    Tile(128, 256),
    Tile(256, 128),
    Tile(256, 160),
    Tile(128, 128, True),
    Tile(128, 160, True),
    Tile(64, 32, True),
    Tile(64, 96, True),
    Tile(64, 160, True),
)


class Problem(NamedTuple):
    images: int
    height: int
    width: int
    """Of the output, or of the input when upsampling is folded in."""
    outputs: int
    steps: int
    """Of k, 64 to a step."""
    stride: int = 1
    activation: str | None = None
    upsampled: bool = False
    layers: int = 1
    boundary: int = 0
    """What the start of every layer is a multiple of."""
    residual: bool = False


class Plan(NamedTuple):
    tile: int
    box_images: int
    box_height: int
    box_width: int
    splits: int
    pair: int
    pixels_first: bool


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@lru_cache(1024)
def _best_box(images: int, height: int, width: int, pixels: int, stride: int) -> tuple[int, ...]:
    """The fewest boxes of at most `pixels` that cover the images, and that box's size."""
    side = 256 // stride  # The copy engine's limit.
    options = []
    for across in range(1, min(width, pixels, side) + 1):
        down = min(height, pixels // across, side)
        deep = min(images, pixels // (across * down))
        count = _ceil_div(images, deep) * _ceil_div(height, down) * _ceil_div(width, across)
        options.append((count, -across, deep, down, across))
    count, _, *box = min(options)
    return count, *box


def _serves(index: int, problem: Problem) -> bool:
    tile = TILES[index]
    if problem.boundary % tile.outputs or (problem.layers > FEW_LAYERS and index > 1):
        return False
    if problem.activation == "geglu":
        return tile.outputs % (2 * BAND) == 0
    return problem.activation is None or tile.sums <= 80


def candidates(problem: Problem, processors: int) -> Iterator[tuple[float, Plan]]:
    """Every sensible plan, with its expected time in clock cycles."""
    pixels = problem.images * problem.height * problem.width
    gated = problem.activation == "geglu"
    splittable = problem.activation is None and not problem.upsampled
    for index, tile in enumerate(TILES):
        if not _serves(index, problem):
            continue
        boxes, deep, down, across = _best_box(*problem[:3], tile.pixels, problem.stride)
        columns = _ceil_div(problem.outputs * (1 + gated), tile.outputs)
        columns *= 4 if problem.upsampled else 1
        most = min(processors // (boxes * columns), problem.steps // 4) if splittable else 1
        for splits in sorted({1, max(1, most // 2), max(1, most)}):
            for pair in (1, 2)[: 1 + (boxes > 1)]:
                steps = _ceil_div(problem.steps, splits)
                work = _ceil_div(boxes, pair) * columns * splits
                waves = _ceil_div(work, processors // pair)
                copied = (deep * down * across + tile.outputs / pair) * 2 * DEPTH
                step = max(tile.pixels * tile.outputs / 32, copied / 45, 130)
                ending = tile.pixels * tile.outputs * (0.16 if gated else 0.1) + 500
                cycles = waves * steps * step + 300 * pair
                cycles += ending * (2 if tile.turns else waves)
                if splits > 1:
                    cycles += 3000 + pixels * problem.outputs * splits / 250
                first = pixels < problem.outputs * (1 + gated)
                yield cycles, Plan(index, deep, down, across, splits, pair, first)


@lru_cache(4096)
def plan(problem: Problem, processors: int) -> Plan:
    return min(candidates(problem, processors))[1]
