"""Checks of memory sizes, counters and pinning."""

from __future__ import annotations

import gc
from inspect import signature

import torch

from opbuild.plugin.accelerator import Accelerator
from opbuild.testing.verdicts import expect, require
from opbuild.units import format_bytes

__all__: list[str] = []

_BLOCK = 64 << 20
# A host counter is the process's resident size, which moves a little by itself.
_SLACK = _BLOCK // 4

_RESETS = {
    "reset_peak_memory_stats": ("max_memory_allocated", "max_memory_reserved"),
    "reset_max_memory_allocated": ("max_memory_allocated",),
    "reset_max_memory_cached": ("max_memory_cached",),
}
_CURRENT = ("memory_allocated", "memory_reserved", "memory_cached")
_PEAKS = ("max_memory_allocated", "max_memory_reserved", "max_memory_cached")


def capacity(a: Accelerator) -> str:
    """Sizes are in bytes, and free memory is part of the total."""
    for where in ((), (a.current_device(),)):
        total, free = a.total_memory(*where), a.available_memory(*where)
        in_bytes = type(total) is int and total >= _BLOCK
        expect(in_bytes, "total_memory", f"gave {total!r}, which cannot be a size in bytes")
        within = type(free) is int and 1 << 20 <= free <= total
        expect(within, "available_memory", f"gave {free!r}, of {total} bytes in all")
    return f"{format_bytes(free)} of {format_bytes(total)} free"


def _read(a: Accelerator) -> dict[str, int]:
    return {member: getattr(a, member)() for member in (*_CURRENT, *_PEAKS)}


def _follow_a_block(a: Accelerator) -> None:
    before = _read(a)
    block = torch.ones(_BLOCK, dtype=torch.uint8, device=a.current_device_name())
    a.synchronize()
    held = _read(a)
    del block
    a.synchronize()
    a.empty_cache()
    after = _read(a)
    rise = held["memory_allocated"] - before["memory_allocated"]
    expect(abs(rise - _BLOCK) <= _SLACK, "memory_allocated", f"rose by {rise} for {_BLOCK} bytes")
    fall = held["memory_allocated"] - after["memory_allocated"]
    expect(abs(fall - _BLOCK) <= _SLACK, "memory_allocated", f"fell by {fall} for {_BLOCK} bytes")
    for member in _CURRENT[1:]:
        expect(held[member] >= held["memory_allocated"] - _SLACK, member, "is below what is in use")
    for member in _PEAKS:
        expect(after[member] >= held["memory_allocated"] - _SLACK, member, "missed a peak")


def counters(a: Accelerator) -> None:
    """The counters follow an allocation, and peaks last until they are reset."""
    require(a, "memory_counters")
    gc.collect()
    a.empty_cache()
    for reset, peaks in _RESETS.items():
        _follow_a_block(a)
        getattr(a, reset)()
        now = _read(a)
        for peak in peaks:
            excess = now[peak] - now[peak.removeprefix("max_")]
            expect(excess <= _SLACK, reset, f"left {peak} {excess} bytes above the current value")
    stated = a.memory_stats().get("allocated_bytes.all.current")
    agrees = stated is not None and abs(stated - a.memory_allocated()) <= _SLACK
    expect(agrees, "memory_stats", f"has {stated!r} for 'allocated_bytes.all.current'")


def pinning(a: Accelerator) -> None:
    """Pinned memory is on the host, aligned, recognised, and holds the same values."""
    values = torch.arange(1001, dtype=torch.float32, device="cpu")[1:]
    aligns = not a._written_for_deepspeed or "align_bytes" in signature(a.pin_memory).parameters
    for alignment in (1, 4096) if aligns else (1,):
        pinned = a.pin_memory(values, alignment) if aligns else a.pin_memory(values)
        expect(isinstance(pinned, torch.Tensor), "pin_memory", f"gave {pinned!r}, not a tensor")
        expect(pinned.device.type == "cpu", "pin_memory", f"gave a tensor on {pinned.device}")
        arrived = pinned.to(a.current_device_name(), non_blocking=True)
        a.synchronize()
        expect(arrived.cpu().equal(values), "pin_memory", "changed the values")
        expect(pinned.data_ptr() % alignment == 0, "pin_memory", f"ignored align_bytes={alignment}")
        expect(a.is_pinned(pinned), "is_pinned", "denies what pin_memory returned")
