"""Notices in-place writes to weights that eager code gathered. They never reach the shard."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opbuild import _torch
from opbuild.errors import UnsupportedError

_PARAMETER = "_deepcompile_parameter"


class _LikeTensor(type(Tensor)):  # type: ignore[misc]
    """A compiled graph's first call fails on any input whose type is not in a list of torch's."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Tensor

    __hash__ = type.__hash__


class GatheredWeight(Tensor, metaclass=_LikeTensor):
    """A plain tensor, but for the ways of changing one that no version counter would show."""

    __torch_function__ = _torch.disabled_torch_function

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise UnsupportedError(
                "A sharded module's weight is a gathered copy, so its new .data would be lost.\n"
                "  Set it before sharding, or copy values in with load_state_dict()."
            )
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        """Freezes or thaws the parameter, from the next read on."""
        vars(self)[_PARAMETER].requires_grad_(mode)
        return self

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return self.detach()  # unlike torch's, it shares the version counter

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def mark_gathered(weight: Tensor, parameter: Tensor) -> Tensor:
    weight.__class__, vars(weight)[_PARAMETER] = GatheredWeight, parameter
    return weight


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
