"""How many compilers may run at once: MAX_JOBS, or what the cores and the memory allow."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from opbuild import host_limits, settings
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
    return max(1, min(host_limits.cores(system), host_limits.memory(system)[0] // bytes_per_job))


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
