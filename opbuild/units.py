"""Sizes and ages as people write them."""

from __future__ import annotations

import math
import re

from opbuild.errors import InputError

_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_AMOUNT = r"\s*([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)\s*([A-Za-z]*)\s*"


def _amount(text: str, units: dict[str, int]) -> float:
    """Negative for a text that is not an amount in these units."""
    match = re.fullmatch(_AMOUNT, text)
    return float(match[1]) * units[match[2]] if match and match[2] in units else -1


def parse_bytes(value: object, name: str, least: int = 1) -> int:
    """Read a count of bytes, or a text such as "2G", "40GiB" (powers of 1024) or "1.5 GB"."""
    size = -1.0
    if isinstance(value, str):
        size = _amount(value.lower(), _BYTES)
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        size = value
    if not least <= size < 2**62:
        raise InputError(
            f"{name}={value!r} is not a size.\n"
            f"  Give {'a positive' if least else 'a'} number of bytes, or a text such as "
            '"2G", "40GiB", "512MiB" or "1.5GB".'
        )
    return math.ceil(size)


def parse_seconds(text: str, name: str) -> float:
    """Read an age such as "90m" or "30d". Not in capitals: "6M" could be meant as months."""
    seconds = _amount(text, _SECONDS)
    if seconds < 0:
        raise InputError(f"{name}={text!r} is not an age.\n  Write it like 90m, 12h, 30d or 2w.")
    return seconds


def format_bytes(size: float, at_least: bool = False) -> str:
    """`at_least` rounds up, so that a printed minimum is enough when it is typed back in."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            value = -(-size * 100 // 1024**power) / 100 if at_least else size / 1024**power
            return f"{value:.2f}{unit}"
    return f"{size:.0f}B"
