"""Where each parameter's optimizer state is: on the device, or offloaded."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_ADAM_SLOTS = 2
_OFFLOADED = "_deepcompile_offloaded"


def is_offloaded(tensor: Tensor) -> bool:
    # By a mark, because on the CPU the device does not tell.
    return _OFFLOADED in vars(tensor)


def elementwise_keys(optimizer: Optimizer, shard: Tensor) -> list[str]:
    """The entries of a shard's state that have a value for each of its elements."""
    state = optimizer.state.get(shard, {}).items()
    return [key for key, value in state if isinstance(value, Tensor) and value.shape == shard.shape]


class OptimizerStates:
    def __init__(
        self, shards: list[Tensor], allocate: Callable[[Tensor], Tensor], replan: Callable[[], None]
    ) -> None:
        self._shards, self._allocate, self._replan = shards, allocate, replan
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._seen: dict[int, int] = {}
        self.resident_bytes = 0
        self.moved_bytes = 0

    def expected_bytes(self, index: int) -> int:
        """Adam's, until an optimizer has stepped this parameter."""
        return self._seen.get(index, _ADAM_SLOTS * self._shards[index].nbytes)

    def host_buffer(self, like: Tensor) -> Tensor:
        buffer = self._allocate(like)
        vars(buffer)[_OFFLOADED] = True
        return buffer

    def entries(
        self, indices: Iterable[int], *only: Optimizer
    ) -> Iterator[tuple[int, dict[str, Any], str]]:
        for index, optimizer in itertools.product(indices, only or self._optimizers):
            for key in elementwise_keys(optimizer, self._shards[index]):
                yield index, optimizer.state[self._shards[index]], key

    def offload_first(self, count: int) -> None:
        """Move out the state of the first parameters. Others come back at their next step."""
        for _, state, key in self.entries(range(count)):
            if not is_offloaded(value := state[key]):
                state[key] = self.host_buffer(value).copy_(value)
                self.resident_bytes -= value.nbytes
                self.moved_bytes += value.nbytes

    def observe(self, optimizer: Optimizer, stepped: list[int]) -> None:
        """Count the state as an optimizer has left it, and plan again if it is not as expected."""
        self._optimizers.add(optimizer)
        before, self.resident_bytes = dict(self._seen), 0
        known = {*stepped, *before}
        for index in range(len(self._shards)):
            values = [state[key] for _, state, key in self.entries([index])]
            self.resident_bytes += sum(value.nbytes for value in values if not is_offloaded(value))
            if values or index in known:
                self._seen[index] = sum(value.nbytes for value in values)
        if self._seen != before:
            self._replan()
