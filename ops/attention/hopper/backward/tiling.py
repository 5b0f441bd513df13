"""The compile-time shape of one variant of the kernels, and how a problem is spread over it."""

from __future__ import annotations

from dataclasses import asdict, dataclass

import torch

from opbuild.ops.attention.protocol import UNBOUNDED, Problem
from opbuild.ops.divisor import ceil_div

ROWS = 64
"""Queries in a tile."""


@dataclass(frozen=True, slots=True)
class Tiling:
    """Each field reaches the kernels as a macro of the same name in capitals."""

    width: int
    """The head size, or that of the values if it is larger."""
    key_registers: int
    """For each thread of the two warpgroups that hold dK and dV."""
    query_registers: int
    """For each thread of the warpgroup that computes dQ."""
    loader_registers: int
    """For each thread of the loader's."""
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
    held: bool = False
    """K and V stay in registers, to spare shared memory's reads."""
    stagger: bool = False
    """dP starts only once the scores have left their accumulators, which saves registers."""
    parted: bool = False
    """Two warpgroups have the same 64 keys: one holds dK, and the other dV."""

    @property
    def keys(self) -> int:
        return 64 if self.parted else 128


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
    """1 is boolean, and 2 is additive in the call's dtype."""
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
    def partial_bytes(self) -> int:
        """Of dK and dV in fp32, for each block of each part."""
        blocks = self.split_units * self.parts * self.unit_blocks
        return blocks * 2 * self.tiling.keys * self.tiling.width * 4

    @property
    def name(self) -> str:
        ways = "_owned" * self.owned + "_split" * bool(self.split_units)
        return f"hopper/backward_d{self.tiling.width}_k{self.tiling.keys}{ways}"

    def features(self, problem: Problem) -> Features:
        masks = {None: 0, torch.bool: 1, problem.dtype: 2}
        return Features(
            bf16=problem.dtype == torch.bfloat16,
            owned=self.owned,
            banded=problem.band != (UNBOUNDED, UNBOUNDED),
            packed=bool(problem.packed),
            mask=masks[problem.mask_dtype],
            softcap=bool(problem.softcap),
            dropout=bool(problem.dropout),
        )


def variant(tiling: Tiling, features: Features) -> dict[str, int]:
    return {name.upper(): int(value) for name, value in (asdict(tiling) | asdict(features)).items()}


def head_tiles(p: Problem) -> int:
    """Tiles of queries in one head, as work.cuh numbers them."""
    return p.packed[0] // ROWS + p.batch if p.packed else ceil_div(p.q_len, ROWS)


def head_blocks(p: Problem, keys: int) -> int:
    """Likewise, blocks of so many keys."""
    return p.packed[1] // keys + p.batch if p.packed else ceil_div(p.kv_len, keys)
