"""Notices in-place writes to weights that eager code gathered. They never reach the shard."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.errors import UnsupportedError


class GatheredWeight(Tensor):
    """A plain tensor, but for the ways of changing one that no version counter would show."""

    __torch_function__ = _torch.disabled_torch_function

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            "After shard(), a module's weight is a gathered copy, so this change would be lost.\n"
            "  Make it before shard(), or through parameters(), or use fully_shard()."
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            self._refuse()
        elif name == "requires_grad":
            self.requires_grad_(bool(value))
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        return self if mode == self.requires_grad and torch.is_grad_enabled() else self._refuse()

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return self.detach()  # unlike torch's, it shares the version counter

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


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
