"""The compile-time shape of one variant of the kernel, and how a problem is spread over it."""

from __future__ import annotations

from dataclasses import asdict, dataclass


@dataclass(frozen=True, slots=True)
class Features:
    """What a variant can do besides plain and causal attention. Each is a macro, as in `Tiling`."""

    dealt: bool = False
    """One thread hands out the tasks (dealer.cuh), and the band may have a left edge."""
    key_mask: bool = False
    packed: bool = False
    softcap: bool = False
    dropout: bool = False


PLAIN = Features()
DEALT = Features(dealt=True)
KEY_MASK = Features(dealt=True, key_mask=True)


@dataclass(frozen=True, slots=True)
class Tiling:
    """Each field reaches the kernel as a macro of the same name in capitals."""

    width: int
    """Columns of the head that one block holds: a multiple of 8, at most 256."""
    keys: int
    """Keys in one block: a multiple of 16."""
    groups: int
    """Warpgroups that compute, with 64 query rows each: 1 to 4."""
    stages: int = 2
    """Blocks of keys, and of values, that shared memory holds."""
    query_stages: int = 2
    """Tiles of queries that it holds. With two or more, the pipeline runs on across tasks."""
    held_steps: int = 0
    """How many 16-column steps of the queries stay in registers, to spare shared memory's reads."""
    panel: int = 64
    """Columns in one swizzled panel of a tile: 16, 32 or 64."""
    paired: bool = False
    """Two blocks hold half of the head each."""
    overlap: bool = False
    """A warpgroup's softmax overlaps its own GEMM with the values, at a cost in registers."""
    joint: bool = False
    """A block's keys and values share barriers: fewer instructions, but it takes a third stage."""
    multicast: bool = False
    """It can be launched as twins. This needs `joint`."""

    @property
    def rows(self) -> int:
        return 64 * self.groups

    @property
    def cluster(self) -> int:
        return 2 if self.paired else 1

    @property
    def name(self) -> str:
        return f"hopper/d{self.width * self.cluster}_q{self.rows}_k{self.keys}"

    def variant(self, bf16: bool, features: Features = PLAIN) -> dict[str, int]:
        fields = asdict(self) | asdict(features)
        return {"BF16": int(bf16)} | {name.upper(): int(value) for name, value in fields.items()}


@dataclass(frozen=True, slots=True)
class Launch:
    """A tiling and the division of one problem's work, as schedule.cuh reads it."""

    tiling: Tiling
    workers: int
    shared_tiles: int
    """How many tiles are cut into equal shares of key blocks; the rest go to workers whole."""
    splits_keys: bool = False
    draws: bool = False
    """Workers take the next tile as they come free. No tile is shared."""
    twins: bool = False
    """A worker is two blocks with adjacent queries, which load each key once between them."""

    @property
    def rows(self) -> int:
        """The queries in a worker's tile."""
        return self.tiling.rows * (2 if self.twins else 1)

    @property
    def cluster(self) -> int:
        return 2 if self.twins else self.tiling.cluster
