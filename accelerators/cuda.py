"""The CUDA back end, and the reference for others. What is not here comes from ``torch.cuda``."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from typing import Any

import torch

from opbuild.accelerators import _cuda_driver, _cuda_graphs
from opbuild.cuda import driver
from opbuild.plugin.accelerator import Accelerator

__all__ = ["CudaAccelerator"]


def _obstacle() -> str | None:
    """Say why CUDA cannot be used, without initialising it."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    newest = driver.version()
    if newest is None:
        return "no NVIDIA driver is installed"
    if newest[0] < int(torch.version.cuda.partition(".")[0]):
        return (
            f"the driver runs CUDA up to {newest[0]}.{newest[1]}, "
            f"and torch was built for {torch.version.cuda}"
        )
    if _cuda_driver.device_count() > 0:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return "the driver sees no GPU"
    return f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU visible"


class CudaAccelerator(Accelerator):
    """NVIDIA GPUs. Selecting it and counting its devices leave CUDA uninitialised."""

    name = "cuda"
    device_type = "cuda"
    priority = 100

    def is_available(self) -> bool:
        """Tell whether torch can use a GPU."""
        return _obstacle() is None

    def unavailable_reason(self) -> str:
        """Say which of torch, the driver and the GPU is missing."""
        return _obstacle() or ""

    def device_count(self) -> int:
        """Return the number of visible GPUs."""
        return _cuda_driver.device_count() if self.is_available() else 0

    def total_memory(self, device_index: int | None = None) -> int:
        """Return the size of a GPU's memory, without making a context on it."""
        return int(torch.cuda.get_device_properties(device_index).total_memory)

    def available_memory(self, device_index: int | None = None) -> int:
        """Return a GPU's free memory from NVML, which needs no context on it."""
        uuid = str(torch.cuda.get_device_properties(device_index).uuid)
        free = _cuda_driver.free_memory(uuid)
        return super().available_memory(device_index) if free is None else free

    def _generation(self) -> int:
        usable = torch.cuda.is_initialized() or self.is_available()
        return torch.cuda.get_device_capability()[0] if usable else 0

    def is_bf16_supported(self) -> bool:
        """Tell whether the GPU has bfloat16 in hardware: capability 8 and up."""
        return self._generation() >= 8

    def is_fp16_supported(self) -> bool:
        """Tell whether the capability is 7 and up, or 6 with ``DS_ALLOW_DEPRECATED_FP16=1``."""
        deprecated = os.environ.get("DS_ALLOW_DEPRECATED_FP16", "").strip().lower()
        return self._generation() >= (6 if deprecated in ("1", "true", "yes", "on") else 7)

    def is_triton_supported(self) -> bool:
        """Tell whether the capability is 8 and up."""
        return self._generation() >= 8

    def range_push(self, msg: str) -> None:
        """Open an NVTX range."""
        self._need("nvtx").range_push(msg)

    def range_pop(self) -> None:
        """Close the innermost NVTX range."""
        self._need("nvtx").range_pop()

    def communication_backend_name(self) -> str:
        """Return ``"nccl"``."""
        return "nccl"

    def graph_pool_handle(self) -> Any:
        """Return a pool that stays usable for as long as it is held."""
        return _cuda_graphs.GraphPool()

    def capture_to_graph(
        self, graph: Any, pool: Any = None, stream: Any = None
    ) -> AbstractContextManager[Any]:
        """Capture into `graph`. A failure leaves the stream, generator and allocator usable."""
        return _cuda_graphs.capture(graph, pool, stream)

    def is_capturing(self) -> bool:
        """Tell whether the current stream is being captured, without initialising CUDA."""
        return bool(torch.cuda.is_initialized()) and torch.cuda.is_current_stream_capturing()

    def op_builder_dir(self) -> str:
        """Return the package of the CUDA builders."""
        return "opbuild.builders.cuda"

    def export_envs(self) -> list[str]:
        """Return the prefix of NCCL's variables."""
        return ["NCCL"]

    def visible_devices_envs(self) -> list[str]:
        """Return ``CUDA_VISIBLE_DEVICES``."""
        return ["CUDA_VISIBLE_DEVICES"]
