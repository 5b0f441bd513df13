"""The machine's GPUs, found without cuInit, after which no forked child could use CUDA."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

Capability = tuple[int, int]

_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and MINOR


def nvml() -> Any:
    """The started NVML module, or None where NVML does not work."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


@functools.cache
def installed() -> tuple[tuple[str, Capability], ...]:
    """Each GPU's UUID and capability, hidden ones included, in NVML's own order."""
    if (api := nvml()) is None:
        return ()
    try:
        handles = map(api.nvmlDeviceGetHandleByIndex, range(api.nvmlDeviceGetCount()))
        return tuple(
            (api.nvmlDeviceGetUUID(h), api.nvmlDeviceGetCudaComputeCapability(h)) for h in handles
        )
    except api.NVMLError:
        return ()


def as_cuda_sees_them() -> list[Capability]:
    """Exact, but slow: a child process initialises CUDA and asks the driver."""
    return _ask_child(*map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")))


@functools.cache
def _ask_child(*inherited: str | None) -> list[Capability]:
    import subprocess

    code = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import report; report()"
    command = [sys.executable, "-I", "-S", "-c", code, os.path.abspath(f"{__file__}/../../..")]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return [(int(major), int(minor)) for major, minor in map(str.split, lines)]


def report() -> None:
    """Print the capability of each GPU that CUDA shows. Initialises it."""
    from ctypes import byref, c_int

    from opbuild.cuda.driver import call

    count, device, value = c_int(), c_int(), c_int()
    call("cuInit", 0)
    call("cuDeviceGetCount", byref(count))
    for index in range(count.value):
        call("cuDeviceGet", byref(device), index)
        for attribute, end in zip(_CAPABILITY_ATTRIBUTES, " \n", strict=True):
            call("cuDeviceGetAttribute", byref(value), attribute, device)
            print(value.value, end=end)
