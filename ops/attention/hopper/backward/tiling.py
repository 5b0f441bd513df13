"""The compile-time shape of one variant of the kernels, and how a problem is spread over it."""

from __future__ import annotations

from dataclasses import asdict, dataclass

import torch

from opbuild.ops.attention.protocol import UNBOUNDED, Problem

ROWS = 64
"""Queries in a tile."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True, slots=True)
class Tiling:
    """Each field reaches the kernels as a macro of the same name in capitals."""

    width: int
    """The head size."""
    groups: int
    """Warpgroups that hold dK and dV, of 64 keys each."""
    key_registers: int
    """For each thread of those."""
    query_registers: int
    """For each thread of the warpgroup that computes dQ."""
    loader_registers: int
    """0 leaves the loader no warpgroup of its own: that of dQ runs it between steps."""
    pass_width: int
    """Columns of dQ that are computed at once: all, or a multiple of 64."""
    stages: int = 4
    """Tiles of Q, and of dO, that shared memory holds."""
    key_stages: int = 2
    """Blocks of K, and of V, that it holds."""
    slots: int = 2
    """Tiles of dS that it holds."""
    outboxes: int = 2
    """Passes of dQ that may be on their way out."""
    panel: int = 64
    """Columns in one swizzled panel of a tile: 16, 32 or 64."""
    held: int = 0
    """1 keeps K in registers, to spare shared memory's reads, and 2 keeps V there too."""
    overlap: bool = False
    """A step's exponentials run beside the GEMMs of the step before, at a cost in registers."""
    stagger: bool = False
    """dP starts only once the scores have left their accumulators, which saves registers."""
    turns: bool = False
    direct: int = 0

    @property
    def keys(self) -> int:
        return 64 * self.groups

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1 + bool(self.loader_registers))


@dataclass(frozen=True, slots=True)
class Features:
    """What else a build is for, as macros likewise. What it does not use is compiled out."""

    bf16: bool = True
    owned: bool = False
    """See `Launch`."""
    banded: bool = False
    """Causal, or with a window."""
    packed: bool = False
    mask: int = 0
    """1 is boolean, 2 is additive in the call's dtype, and 3 is additive in float32."""
    softcap: bool = False
    dropout: bool = False


@dataclass(frozen=True, slots=True)
class Launch:
    """A tiling and the division of one problem's work, as work.cuh reads it."""

    tiling: Tiling
    owned: bool
    """Whether a unit has all the keys of its head, so that dQ needs no atomic sums."""
    head_units: int
    """Units of one key head."""
    unit_blocks: int
    """The most blocks that a unit has."""
    units: int
    split_units: int = 0
    """How many of the last units are cut into `parts` shares."""
    parts: int = 1

    @property
    def shares(self) -> int:
        return self.units + self.split_units * (self.parts - 1)

    @property
    def name(self) -> str:
        ways = "_owned" * self.owned + "_split" * bool(self.split_units)
        return f"hopper/backward_d{self.tiling.width}_k{self.tiling.keys}{ways}"

    def variant(self, problem: Problem) -> dict[str, int]:
        masks = {None: 0, torch.bool: 1, problem.dtype: 2, torch.float32: 3}
        features = Features(
            bf16=problem.dtype == torch.bfloat16,
            owned=self.owned,
            banded=problem.band != (UNBOUNDED, UNBOUNDED),
            packed=bool(problem.packed),
            mask=masks[problem.mask_dtype],
            softcap=bool(problem.softcap),
            dropout=bool(problem.dropout),
        )
        return variant(self.tiling, features)


def variant(tiling: Tiling, features: Features) -> dict[str, int]:
    return {name.upper(): int(value) for name, value in (asdict(tiling) | asdict(features)).items()}


def runs(problem: Problem, side: int, size: int) -> int:
    """How many runs of `size` queries (side 0) or keys (side 1) a head has, as work.cuh counts."""
    if problem.packed:
        return problem.packed[side] // size + problem.batch
    return ceil_div((problem.q_len, problem.kv_len)[side], size)
