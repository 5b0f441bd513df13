"""Chooses a GEMM's tile, box and split of k, from a model of its running time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import ceil
from typing import NamedTuple

FEW_LAYERS, MANY_LAYERS = 3, 24  # The second fills the 4 KB of kernel arguments.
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


TILES = (
    Tile(128, 32),
    Tile(128, 160),
    Tile(128, 64),
    Tile(128, 96),
    Tile(128, 128),
    Tile(128, 256),
    Tile(256, 160),
    Tile(128, 128, True),
    Tile(128, 160, True),
    Tile(64, 32, True),
    Tile(64, 160, True),
)
# Each build's tile and its most layers. Large arguments slow a launch, so few builds take many.
BUILDS = (*((tile, FEW_LAYERS) for tile in TILES), *((tile, MANY_LAYERS) for tile in TILES[:2]))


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

    @property
    def layer_slots(self) -> int:
        return FEW_LAYERS if self.layers <= FEW_LAYERS else MANY_LAYERS


class Plan(NamedTuple):
    tile: Tile
    box_images: int
    box_height: int
    box_width: int
    splits: int
    pixels_first: bool


@lru_cache(1024)
def _best_box(images: int, height: int, width: int, pixels: int, stride: int) -> tuple[int, ...]:
    """The fewest boxes of at most `pixels` that cover the images, and that box's size."""
    side = 256 // stride  # TMA's limit.
    options = []
    for across in range(1, min(width, pixels, side) + 1):
        down = min(height, pixels // across, side)
        deep = min(images, pixels // (across * down))
        count = ceil(images / deep) * ceil(height / down) * ceil(width / across)
        options.append((count, -across, deep, down, across))
    count, _, *box = min(options)
    return count, *box


def _serves(tile: Tile, problem: Problem) -> bool:
    if problem.boundary % tile.outputs or (tile, problem.layer_slots) not in BUILDS:
        return False
    if problem.activation == "geglu":
        return tile.outputs % (2 * BAND) == 0
    return problem.activation is None or tile.sums <= 64


def candidates(problem: Problem, processors: int) -> Iterator[tuple[float, Plan]]:
    """Every sensible plan, with its expected time in microseconds."""
    pixels = problem.images * problem.height * problem.width
    weight_rows = problem.outputs * (2 if problem.activation == "geglu" else 1)
    splittable = problem.activation is None and not problem.upsampled
    for tile in TILES:
        if not _serves(tile, problem):
            continue
        boxes, deep, down, across = _best_box(*problem[:3], tile.pixels, problem.stride)
        tiles = boxes * ceil(weight_rows / tile.outputs) * (4 if problem.upsampled else 1)
        most = min(processors // tiles, problem.steps // 4) if splittable else 1
        # With a little over one wave of tiles, thinner slices waste less of the last wave.
        thinner = (2, 3) if splittable and tiles < 3 * processors and problem.steps >= 40 else ()
        for splits in sorted({1, max(1, most // 2), max(1, most), *thinner}):
            time = _microseconds(problem, tile, deep * down * across, tiles, splits, processors)
            yield time, Plan(tile, deep, down, across, splits, pixels < weight_rows)


def _microseconds(
    problem: Problem, tile: Tile, box: int, tiles: int, splits: int, processors: int
) -> float:
    """The constants are a least-squares fit to timings of real models' GEMMs on an H200."""
    waves, busy = ceil(tiles * splits / processors), min(1, tiles * splits / processors)
    area = tile.pixels * tile.outputs / 128**2
    # A step waits for the tensor cores or for its copies, and for both when they are about equal.
    # Copies slow down as more processors share L2.
    multiplying = 0.309 * area
    copying = 0.023 + (box + tile.outputs) / 256 * (0.042 + 0.221 * busy)
    step: float = (multiplying**4 + copying**4) ** 0.25
    # A tile with many sums has no registers in which to load its residual meanwhile.
    ending = area * (0.965 + problem.residual * (1.492 if tile.sums > 80 else 0.342))
    time = 3.0 + waves * ceil(problem.steps / splits) * step
    time += ending * (1 + (waves - 1) * (0.471 if tile.turns else 1))
    if splits > 1:
        sums = problem.images * problem.height * problem.width * problem.outputs * splits
        time += 0.982 + 2.9e-6 * sums
    return time


def plan(problem: Problem, processors: int) -> Plan:
    return min(candidates(problem, processors))[1]
