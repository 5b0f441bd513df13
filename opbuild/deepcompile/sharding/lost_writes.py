"""Notices in-place writes to weights that eager code gathered. They never reach the shard."""

from __future__ import annotations

from torch import Tensor

from opbuild import _torch
from opbuild.errors import UnsupportedError


class LostWrites:
    def __init__(self) -> None:
        self._probes: dict[str, tuple[Tensor, int]] = {}

    def watch(self, name: str, weight: Tensor) -> None:
        if weight.is_inference() or self._was_written(name):
            return
        probe = weight.detach()
        probe.data = weight.new_empty(0)  # keeps the weight's version counter, and not its memory
        self._probes[name] = (probe, _torch.version_of(probe))

    def _was_written(self, name: str) -> bool:
        probe, version = self._probes.get(name, (None, 0))
        return probe is not None and _torch.version_of(probe) != version

    def check(self) -> None:
        written = [name for name in self._probes if self._was_written(name)]
        self._probes.clear()
        if written:
            raise UnsupportedError(
                f"'{written[0]}' was changed in place through its module, which changes only a "
                "gathered copy.\n"
                "  Do it before shard(), or use load_state_dict() or the shards in parameters()."
            )
