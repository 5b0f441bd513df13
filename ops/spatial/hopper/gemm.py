"""Turns the sizes of a convolution or of linear layers into a launch of gemm.cu."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.cuda.launch import LATE
from opbuild.ops.divisor import divisor
from opbuild.ops.gpu import gpu_of
from opbuild.ops.pointers import address
from opbuild.ops.spatial.hopper.maps import image_map, weight_map
from opbuild.ops.spatial.hopper.plan import BUILDS, DEPTH, Plan, Problem, Tile, plan
from opbuild.ops.spatial.hopper.reshape import Reshapes
from opbuild.ops.spatial.layout import ACTIVATIONS
from opbuild.ops.spatial.native import Libraries

_NO_END = 2**31 - 1


def steps_of(channels: int) -> int:
    return -(-channels // DEPTH)


def macros(tile: Tile, layers: int) -> dict[str, int]:
    turns = int(tile.turns)
    return {"TILE_M": tile.pixels, "TILE_N": tile.outputs, "TURNS": turns, "LAYERS": layers}


class Sizes(NamedTuple):
    """All that a launch depends on, apart from addresses."""

    x: Sequence[int]
    """`[N, C, H, W]`. A matrix is an image of one line."""
    covered: Sequence[int]
    """The height and width of the output, or of the input when upsampling is folded in."""
    outputs: tuple[int, ...]
    """Of each layer."""
    activation: str | None = None
    residual: bool = False
    taps: int = 1
    stride: int = 1
    padding: int = 0
    upsampled: bool = False
    shortcut: tuple[int, ...] = ()
    """The channels of each of its inputs."""

    def problem(self) -> Problem:
        steps = self.taps**2 * steps_of(self.x[1]) + sum(map(steps_of, self.shortcut))
        (height, width), layers = self.covered, self.outputs
        return Problem(
            *(self.x[0], height, width, sum(layers), steps, self.stride, self.activation),
            *(self.upsampled, len(layers), math.gcd(*layers[:-1]), self.residual),
        )


class Gemm:
    """Every tiling is a build of its own, so that they compile in parallel."""

    def __init__(self, build: Callable[..., Any], reshapes: Reshapes) -> None:
        self.builds = {each: Libraries(partial(build, **macros(*each))) for each in BUILDS}
        self._reshapes = reshapes
        self.bound = lru_cache(4096)(self._bind)

    def run(
        self,
        sizes: Sizes,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        residual: Tensor | None,
        out: Tensor,
        shortcut_bias: Tensor | None = None,
    ) -> Tensor:
        """A shortcut's inputs follow `x` in `inputs`, and its weight is the second."""
        launch, splits = self.bound(sizes, out.dtype, out.device)
        sums = out.new_empty(splits, out.numel(), dtype=torch.float32) if splits > 1 else None
        launch(*map(address, (*inputs, *weights, residual, shortcut_bias, out, sums, *biases)))
        return out if sums is None else self._reshapes.add_splits(sums, out)

    def _bind(self, sizes: Sizes, dtype: torch.dtype, device: torch.device) -> tuple[Any, int]:
        problem, processors = sizes.problem(), gpu_of(device).multiprocessors
        chosen, slots = plan(problem, processors), problem.layer_slots
        geometry = _geometry(sizes, problem, chosen)
        box, box_rows = chosen[1:4], _tile_outputs(problem, chosen.tile)
        copies = (2 if sizes.activation == "geglu" else 1) * (4 if sizes.upsampled else 1)
        depth = sizes.taps**2 * sizes.x[1]
        weights = [weight_map(dtype, copies * rows, depth, box_rows) for rows in sizes.outputs]
        shapes = [(problem.images, channels, *sizes.covered) for channels in sizes.shortcut]
        if shapes:
            weights.append(weight_map(dtype, problem.outputs, sum(sizes.shortcut), box_rows))
        argument = {
            "x": image_map(dtype, sizes.x, box, sizes.stride),
            "shortcut": filled([image_map(dtype, shape, box) for shape in shapes], 2),
            "weights": filled(weights, slots),
            "g": geometry,
            **dict.fromkeys(("residual", "shortcut_bias", "out", "partial_sums"), LATE),
            "ends": filled(list(accumulate(sizes.outputs)), slots, _NO_END),
            "biases": filled([LATE] * problem.layers, slots),
        }
        module = self.builds[chosen.tile, slots][dtype]
        blocks, constants = min(processors, geometry["work_count"]), module.constants
        grid = module.gemm_kernel.configure(
            blocks, constants["kThreads"], shared=constants["kSharedBytes"], dependent=True
        )
        return grid.bind(device, argument), geometry["splits"]


def filled(items: list[Any], length: int, rest: object = None) -> list[Any]:
    return items + [rest] * (length - len(items))


def _tile_outputs(problem: Problem, tile: Tile) -> int:
    return tile.outputs // 2 if problem.activation == "geglu" else tile.outputs


def _geometry(sizes: Sizes, problem: Problem, chosen: Plan) -> dict[str, Any]:
    down = math.ceil(problem.height / chosen.box_height)
    across = math.ceil(problem.width / chosen.box_width)
    boxes = math.ceil(problem.images / chosen.box_images) * down * across
    columns = math.ceil(problem.outputs / _tile_outputs(problem, chosen.tile))
    columns *= 4 if sizes.upsampled else 1
    channels, head_channels = sizes.x[1], sum(sizes.shortcut[:1])
    main_steps = sizes.taps**2 * steps_of(channels)
    split_steps = math.ceil(problem.steps / chosen.splits)
    splits = math.ceil(problem.steps / split_steps)
    return {
        "images": problem.images,
        "height": problem.height,
        "width": problem.width,
        "box_images": chosen.box_images,
        "box_height": divisor(chosen.box_height),
        "box_width": divisor(chosen.box_width),
        "boxes_down": divisor(down),
        "boxes_across": divisor(across),
        "taps_across": divisor(sizes.taps),
        "channel_steps": divisor(steps_of(channels)),
        "stride": sizes.stride,
        "padding": sizes.padding,
        "channels": channels,
        "head_channels": head_channels,
        "main_steps": main_steps,
        "head_steps": main_steps + steps_of(head_channels),
        "steps": problem.steps,
        "outputs": problem.outputs,
        "near_tiles": divisor(boxes if chosen.pixels_first else columns),
        "far_tiles": divisor(columns if chosen.pixels_first else boxes),
        "splits": splits,
        "split_steps": split_steps,
        "work_count": boxes * columns * splits,
        "activation": ACTIVATIONS.index(sizes.activation),
        "pixels_first": chosen.pixels_first,
        "upsampled": sizes.upsampled,
    }
