"""What the CUDA back end asks of NVIDIA's driver and of NVML, around torch."""

from __future__ import annotations

import ctypes
import os

import torch

from opbuild.cuda import devices, driver

_CAPTURE_INVALIDATED = 2  # CU_STREAM_CAPTURE_STATUS_INVALIDATED
_CAPTURE_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def _names_mig_devices() -> bool:
    return "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", "")


def device_count() -> int:
    """Count the visible devices without cuInit, after which no forked child could use CUDA."""
    if torch.cuda.is_initialized():
        return torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not visible.strip():
        return 0
    # torch counts through NVML, but calls cuInit for MIG names and when NVML fails.
    if _names_mig_devices() or devices.nvml() is None:
        return len(devices.as_cuda_sees_them())
    return torch.cuda.device_count()


def free_memory(uuid: str) -> int | None:
    """Ask NVML for a device's free bytes. It numbers devices its own way, hence the UUID."""
    nvml = devices.nvml()
    if nvml is None:
        return None
    bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
    try:
        handle = nvml.nvmlDeviceGetHandleByUUID(("MIG-" if _names_mig_devices() else "GPU-") + bare)
        return int(nvml.nvmlDeviceGetMemoryInfo(handle).free)
    except nvml.NVMLError:  # Unified-memory devices, and MIG slices without the permission.
        return None


def capture_is_invalid(stream: int) -> bool:
    """Tell whether a forbidden call has spoilt the capture on a stream."""
    status = ctypes.c_int(0)
    driver.library().cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
    return status.value == _CAPTURE_INVALIDATED


def restart_capture(stream: int) -> None:
    """Throw away the capture on a stream, in whatever state, and begin an empty one."""
    handle, graph = ctypes.c_void_p(stream), ctypes.c_void_p()
    if driver.library().cuStreamEndCapture(handle, ctypes.byref(graph)) == 0 and graph:
        driver.library().cuGraphDestroy(graph)
    driver.library().cuStreamBeginCapture_v2(handle, _CAPTURE_RELAXED)
