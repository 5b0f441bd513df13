"""Byte counts as people write them."""

from __future__ import annotations

import math
import re

from opbuild.errors import InputError

_UNITS = {
    "": 1,
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}


def parse_bytes(value: object, name: str) -> int:
    """Read a count of bytes, or a text such as "40GiB" or "1.5 GB"."""
    size = 0.0
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*", value.lower())
        size = float(match[1]) * _UNITS.get(match[2], 0) if match else 0
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        size = value
    if not 1 <= size < 2**62:
        raise InputError(
            f"{name}={value!r} is not a size.\n"
            '  Give a positive number of bytes, or a text such as "40GiB", "512MiB" or "1.5GB".'
        )
    return math.ceil(size)


def format_bytes(size: int, at_least: bool = False) -> str:
    """`at_least` rounds up, so that a printed minimum is enough when it is typed back in."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            value = -(-size * 100 // 1024**power) / 100 if at_least else size / 1024**power
            return f"{value:.2f}{unit}"
    return f"{size}B"
