"""The memory and the cores that this process may use, within its container's limits.

`system` is the root of the file system that holds /proc and /sys.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def kilobyte_fields(path: Path) -> dict[str, int]:
    """The sizes in a file such as /proc/meminfo, in bytes."""
    return {k: int(v) * 1024 for k, v in re.findall(r"^(\w+):\s*(\d+) kB", _read(path), re.M)}


def _cgroups(system: Path, controller: str) -> Iterator[Path]:
    """Our cgroup's folder and those above it, in both versions of the hierarchy."""
    for line in _read(system / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = system / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (top / folder for folder in (own, *own.parents))


def memory(system: Path = Path("/")) -> tuple[int, int]:
    """(free, total), in bytes."""
    sizes = kilobyte_fields(system / "proc/meminfo")
    total = sizes.get("MemTotal", 2**62)
    free = sizes.get("MemAvailable", sizes.get("MemFree", total))
    for group in _cgroups(system, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdecimal():
            # Usage counts the page cache, which the kernel gives back on demand.
            spare = re.findall(
                r"^(?:total_)?inactive_file (\d+)", _read(group / "memory.stat"), re.M
            )
            total = min(total, int(limit))
            free = min(free, total, int(limit) - int(used or 0) + max(map(int, spare), default=0))
    return max(0, free), total


def cores(system: Path = Path("/")) -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _cgroups(system, "cpu"):
        old = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        if match := re.fullmatch(r"(\d+) ([1-9]\d*)", _read(group / "cpu.max") or old):
            counts.append(math.ceil(int(match[1]) / int(match[2])))
    return min(counts)
