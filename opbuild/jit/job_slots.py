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

_held: dict[int, int] = {}
"""Thread -> its jobs. So what Ctrl-C keeps a thread from giving back, its next build replaces."""
_changed = threading.Condition()


def _forget_other_threads() -> None:
    global _changed
    _held.clear()
    _changed = threading.Condition()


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
    limit, thread = job_count(bytes_per_job), threading.get_ident()
    try:
        with _changed:
            release()
            # The timeout covers a release that was interrupted before it could tell us.
            while (free := limit - sum(_held.copy().values())) <= 0:
                _changed.wait(1)
            granted = _held[thread] = min(wanted, free)
        yield granted
    finally:
        release(thread)


def release(thread: int | None = None) -> None:
    """Give back what a thread holds: by default, this one."""
    if _held.pop(thread or threading.get_ident(), None):
        with _changed:
            _changed.notify_all()
