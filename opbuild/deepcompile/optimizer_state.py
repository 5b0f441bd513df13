"""Where each parameter's optimizer state is: on the device, or offloaded."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

if TYPE_CHECKING:
    from opbuild.deepcompile.engine import Engine

_ADAM_SLOTS = 2
_OFFLOADED = "_deepcompile_offloaded"


def is_offloaded(tensor: Tensor) -> bool:
    # By a mark, because on the CPU the device does not tell.
    return _OFFLOADED in vars(tensor)


def elementwise_state(optimizer: Optimizer, shard: Tensor) -> Iterator[tuple[dict[str, Any], str]]:
    """The entries of a shard's state that have a value for each of its elements."""
    state = optimizer.state.get(shard, {})
    for key, value in state.items():
        if isinstance(value, Tensor) and value.shape == shard.shape:
            yield state, key


class OptimizerStates:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._seen: dict[int, int] = {}
        self.resident_bytes = 0
        self.moved_bytes = 0

    def expected_bytes(self, index: int) -> int:
        """Adam's, until an optimizer has stepped this parameter."""
        return self._seen.get(index, _ADAM_SLOTS * self._engine.params[index].shard.nbytes)

    def host_buffer(self, like: Tensor) -> Tensor:
        buffer = self._engine.handle.host_buffer(like)
        vars(buffer)[_OFFLOADED] = True
        return buffer

    def _entries(self, index: int) -> Iterator[tuple[dict[str, Any], str]]:
        for optimizer in self._optimizers:
            yield from elementwise_state(optimizer, self._engine.params[index].shard)

    def offload_first(self, count: int) -> None:
        """Move out the state of the first parameters. Others come back at their next step."""
        for index in range(count):
            for state, key in self._entries(index):
                if not is_offloaded(value := state[key]):
                    state[key] = self.host_buffer(value).copy_(value)
                    self.resident_bytes -= value.nbytes
                    self.moved_bytes += value.nbytes

    def observe(self, optimizer: Optimizer, stepped: list[int]) -> None:
        """Count the state as an optimizer has left it, and plan again if it is not as expected."""
        self._optimizers.add(optimizer)
        before, self.resident_bytes = dict(self._seen), 0
        known = {*stepped, *before}
        for index in range(len(self._engine.params)):
            values = [state[key] for state, key in self._entries(index)]
            self.resident_bytes += sum(value.nbytes for value in values if not is_offloaded(value))
            if values or index in known:
                self._seen[index] = sum(value.nbytes for value in values)
        if self._seen != before:
            self._engine.resize()
