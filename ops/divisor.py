"""Division of sizes: rounded up, and the host's half of `Divisor` in opbuild/device/math.cuh."""

from __future__ import annotations

from typing import NamedTuple


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Divisor(NamedTuple):
    value: int
    multiplier: int
    shift: int


def divisor(by: int) -> Divisor:
    """The kernel argument that divides numbers below 2^31 by `by`, which is at least 1."""
    shift = (by - 1).bit_length()
    return Divisor(by, (((1 << shift) - by) << 32) // by + 1, shift)
