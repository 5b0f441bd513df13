"""The host as a device module.

``torch.cpu`` has no random numbers, memory counters or timed events. This module has the shape of
``torch.cuda``, and gives the defaults of every accelerator whose tensors live on the host. Work is
synchronous, so streams only keep track of which is current. Memory in use is the process's
resident size.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from opbuild import host_limits
from opbuild.errors import InputError

__all__: list[str] = []

amp = torch.cpu.amp
default_generators = (torch.default_generator,)


def is_available() -> bool:
    """Return True: there is always a host."""
    return True


def is_bf16_supported() -> bool:
    """Return True: torch computes in bfloat16 on every CPU."""
    return True


def device_count() -> int:
    """Return 1: all cores are one device."""
    return 1


def set_device(device: int) -> None:
    """Accept any index, so that code written for one device a rank runs unchanged."""


def synchronize(device: int | None = None) -> None:
    """Return at once: nothing is ever pending."""


def get_rng_state(device: int | None = None) -> torch.Tensor:
    """Return the host generator's state."""
    return torch.default_generator.get_state()


def set_rng_state(state: torch.Tensor, device: int | None = None) -> None:
    """Restore the host generator's state."""
    torch.default_generator.set_state(state)


def manual_seed(seed: int) -> None:
    """Seed the host generator alone; ``torch.manual_seed`` would seed every device."""
    torch.default_generator.manual_seed(int(seed))


manual_seed_all = manual_seed
initial_seed = torch.initial_seed


class Event:
    """A moment on the host's clock."""

    def __init__(self, enable_timing: bool = False, **_options: Any) -> None:
        self._recorded_at: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        """Note the time."""
        self._recorded_at = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        """Return at once."""

    def synchronize(self) -> None:
        """Return at once."""

    def query(self) -> bool:
        """Return True: earlier work is done."""
        return True

    def elapsed_time(self, end_event: Event) -> float:
        """Return the milliseconds from this event to another."""
        if self._recorded_at is None or end_event._recorded_at is None:
            raise InputError("Call record() on both events before elapsed_time().")
        return (end_event._recorded_at - self._recorded_at) * 1e3


class Stream:
    """A queue that is always empty."""

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.device = torch.device("cpu")
        self.priority = priority

    def wait_stream(self, stream: Stream) -> None:
        """Return at once."""

    def wait_event(self, event: Event) -> None:
        """Return at once."""

    def synchronize(self) -> None:
        """Return at once."""

    def query(self) -> bool:
        """Return True: earlier work is done."""
        return True

    def record_event(self, event: Event | None = None) -> Event:
        """Record an event, new unless given, and return it."""
        event = event or Event()
        event.record(self)
        return event


_DEFAULT_STREAM = Stream()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stream = _DEFAULT_STREAM
        self.ranges: list[contextlib.ExitStack] = []


_thread = _ThreadState()


def default_stream(device: int | None = None) -> Stream:
    """Return the stream that every thread starts with."""
    return _DEFAULT_STREAM


def current_stream(device: int | None = None) -> Stream:
    """Return this thread's stream."""
    return _thread.stream


@contextlib.contextmanager
def stream(chosen: Stream | None) -> Iterator[None]:
    """Make a stream this thread's current one."""
    before = _thread.stream
    _thread.stream = chosen or before
    try:
        yield
    finally:
        _thread.stream = before


def range_push(message: str) -> None:
    """Open a range in ``torch.profiler``'s timeline."""
    scope = contextlib.ExitStack()
    scope.enter_context(torch.profiler.record_function(message))
    _thread.ranges.append(scope)


def range_pop() -> None:
    """Close the innermost range, if one is open."""
    if _thread.ranges:
        _thread.ranges.pop().close()


class _Peak:
    """The highest resident size since the last reset.

    The kernel's own mark is exact, but some sandboxes lack it or cannot reset it. There it counts
    only once it has moved, and the sizes seen by callers fill the gap.
    """

    def __init__(self) -> None:
        self.stale_mark = 0
        self.seen = 0

    def sample(self) -> tuple[int, int]:
        status = host_limits.kilobyte_fields(Path("/proc/self/status"))
        mark = status.get("VmHWM", 0)
        self.seen = max(self.seen, status["VmRSS"], mark if mark > self.stale_mark else 0)
        return status["VmRSS"], self.seen

    def reset(self) -> None:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # See proc(5).
        status = host_limits.kilobyte_fields(Path("/proc/self/status"))
        self.stale_mark, self.seen = status.get("VmHWM", 0), status["VmRSS"]


_peak = _Peak()


def memory_allocated(device: int | None = None) -> int:
    """Return the process's resident size."""
    return _peak.sample()[0]


def max_memory_allocated(device: int | None = None) -> int:
    """Return the peak resident size since the last reset."""
    return _peak.sample()[1]


memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated


def reset_peak_memory_stats(device: int | None = None) -> None:
    """Start the peak again from the current resident size."""
    _peak.reset()


def memory_stats(device: int | None = None) -> dict[str, int]:
    """Return the resident size and its peak under torch's keys."""
    sizes = dict(zip(("current", "peak"), _peak.sample(), strict=True))
    return {
        f"{kind}_bytes.all.{when}": size
        for kind in ("allocated", "reserved")
        for when, size in sizes.items()
    }


def empty_cache() -> None:
    """Give the C library's free heap back to the system, where it is glibc."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def mem_get_info(device: int | None = None) -> tuple[int, int]:
    """Return free and total memory, within a container's limit."""
    return host_limits.memory()


def placed(tensor: torch.Tensor, align_bytes: int, *, pinned: bool) -> torch.Tensor:
    """Return a host tensor, or a copy of it, that is aligned and, if asked, page-locked."""
    if tensor.device.type != "cpu":
        raise InputError(f"Only host tensors can be pinned, and this one is on {tensor.device}.")
    if align_bytes < 0 or align_bytes & (align_bytes - 1):
        raise InputError(f"align_bytes must be a power of two, or 0 for a page; got {align_bytes}.")
    alignment = align_bytes or mmap.PAGESIZE
    result = tensor.pin_memory() if pinned else tensor
    if result.data_ptr() % alignment == 0:
        return result
    raw = torch.empty(tensor.nbytes + alignment, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    start = -raw.data_ptr() % alignment
    return raw[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
