"""How many compilers may run at once: MAX_JOBS, or what the cores and the memory allow."""

from __future__ import annotations

import contextlib
import math
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from opbuild import settings
from opbuild.errors import InputError

GIB = 1 << 30
# What one compiler process needs: torch's headers cost far more than a kernel.
LIGHT_JOB_BYTES, TORCH_JOB_BYTES = GIB // 2, 5 * GIB // 2

_busy = 0
_changed = threading.Condition()


def _forget_other_threads() -> None:
    global _busy, _changed
    _busy, _changed = 0, threading.Condition()


os.register_at_fork(after_in_child=_forget_other_threads)


def job_count(bytes_per_job: int = LIGHT_JOB_BYTES, system: Path = Path("/")) -> int:
    if value := settings.text("MAX_JOBS"):
        if not value.isdecimal() or int(value) < 1:
            raise InputError(
                f"MAX_JOBS={value!r} is not a count. Set it to 1 or more, or unset it."
            )
        return int(value)
    fit = free_memory(system) / bytes_per_job
    return max(1, int(min(len(os.sched_getaffinity(0)), _cpu_quota(system), fit)))


@contextlib.contextmanager
def reserve(wanted: int, bytes_per_job: int) -> Iterator[int]:
    """Up to `wanted` jobs, out of the allowance that all of this process's builds share."""
    global _busy
    limit = job_count(bytes_per_job)
    with _changed:
        _changed.wait_for(lambda: _busy < limit)
        granted = min(wanted, limit - _busy)
        _busy += granted
    try:
        yield granted
    finally:
        with _changed:
            _busy -= granted
            _changed.notify_all()


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(system: Path, controller: str) -> Iterator[Path]:
    """Our cgroup's folder and those above it, in both versions of the hierarchy."""
    for line in _read(system / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = system / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (top / folder for folder in (own, *own.parents))


def free_memory(system: Path = Path("/")) -> float:
    available = re.search(r"MemAvailable: *(\d+)", _read(system / "proc/meminfo"))
    amounts = [int(available[1]) * 1024 if available else math.inf]
    for group in _cgroups(system, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdecimal():
            # Usage counts the page cache, which the kernel gives back on demand.
            stats = _read(group / "memory.stat")
            spare = re.findall(r"^(?:total_)?inactive_file (\d+)", stats, re.MULTILINE)
            amounts.append(int(limit) - int(used or 0) + max(map(int, spare), default=0))
    return min(amounts)


def _cpu_quota(system: Path) -> float:
    quotas = [math.inf]
    for group in _cgroups(system, "cpu"):
        old = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        if match := re.fullmatch(r"(\d+) ([1-9]\d*)", _read(group / "cpu.max") or old):
            quotas.append(math.ceil(int(match[1]) / int(match[2])))
    return min(quotas)
