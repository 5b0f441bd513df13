"""How much of the device's memory belongs to something other than a sharded model."""

from __future__ import annotations

import torch

from opbuild.deepcompile.sharding.settings import Settings

_DEFAULT_SHARE = 0.7  # of the free memory, when no budget is given


class Meter:
    """The CPU has only the size of the whole process to go by, so there nothing is measured."""

    def __init__(self, settings: Settings) -> None:
        self._accelerator, self._device = settings.accelerator, settings.device
        self.works = self._device.type != "cpu" and self._accelerator.supports("memory_counters")
        if self.works:
            _allocate_workspaces(self._device)

    def allocated(self) -> int:
        return self._accelerator.memory_allocated() if self.works else 0

    def default_budget(self, world: int) -> int:
        free = self._accelerator.available_memory()
        if self._device.type == "cpu":
            free //= world  # the ranks may all be on this host
        return self.allocated() + int(_DEFAULT_SHARE * free)


def _allocate_workspaces(device: torch.device) -> None:
    """BLAS takes tens of MiB at its first call in each thread. The first plan must count them."""
    with torch.inference_mode(False), torch.enable_grad():
        square = torch.ones(16, 16, device=device, requires_grad=True)
        torch.nn.functional.linear(square, square, square[0]).sum().backward()
