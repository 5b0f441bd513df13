"""Checks of streams and events."""

from __future__ import annotations

import contextlib

import torch

from opbuild.plugin.accelerator import Accelerator
from opbuild.testing.verdicts import blaming, expect, expect_equal, require

__all__: list[str] = []


def _fill_late(a: Accelerator, target: torch.Tensor, value: float) -> None:
    """Queue enough work before the write for a missing wait to show."""
    size = 64 if a.device_type == "cpu" else 2048
    busy = torch.ones(size, size, device=target.device)
    for _ in range(32):
        busy = busy @ busy / size
    target.copy_(busy[0, : target.numel()] * value)


def current(a: Accelerator) -> None:
    """A stream is current inside its block, and only there."""
    require(a, "streams")
    with blaming("Stream"):
        side = a.Stream()
    before = a.current_stream()
    expect_equal(a.current_stream(a.current_device()), before, "current_stream", "given an index")
    expect(side != before, "Stream", "a new stream equals the current one")
    with contextlib.suppress(KeyError), a.stream(side):
        expect(a.current_stream() == side, "stream", "the stream is not current in its block")
        expect(a.default_stream() != side, "default_stream", "follows the current stream")
        with a.stream(None):
            expect(a.current_stream() == side, "stream", "None changed the current stream")
        raise KeyError
    expect(a.current_stream() == before, "stream", "an error left the block's stream current")
    with a.stream(side):
        pass
    expect(a.current_stream() == before, "stream", "the stream is still current after its block")


def order(a: Accelerator) -> None:
    """Waiting for a stream, or for the device, waits for its work."""
    require(a, "streams")
    side, data = a.Stream(), torch.zeros(8, device=a.current_device_name())
    a.synchronize()
    with a.stream(side):
        _fill_late(a, data, 1)
    with blaming("Stream"):
        a.current_stream().wait_stream(side)
        expect(data.eq(1).all(), "Stream", "work ran ahead of the stream that wait_stream named")
    with a.stream(side):
        _fill_late(a, data, 2)
    if a.is_synchronized_device():
        expect(side.query(), "is_synchronized_device", "is true, but work was still pending")
    a.synchronize()
    with blaming("Stream"):
        expect(side.query(), "synchronize", "returned while a stream had work pending")
    expect(data.eq(2).all(), "synchronize", "returned before the work was done")


def events(a: Accelerator) -> None:
    """An event marks a point in a stream's work, and two of them time it."""
    require(a, "streams")
    side, data = a.Stream(), torch.zeros(8, device=a.current_device_name())
    timed = not a.use_host_timers()
    a.synchronize()
    with blaming("Event"):
        start, end = (a.Event(enable_timing=True) if timed else a.Event() for _ in range(2))
        with a.stream(side):
            start.record()
            _fill_late(a, data, 3)
            end.record()
        end.wait(a.current_stream())
        expect(data.eq(3).all(), "Event", "work ran ahead of the event that it waited for")
        end.synchronize()
        expect(end.query(), "Event", "query() is false after synchronize()")
        if timed:
            elapsed = start.elapsed_time(end)
            expect(elapsed > 0, "Event", f"elapsed_time() gave {elapsed} for real work")
