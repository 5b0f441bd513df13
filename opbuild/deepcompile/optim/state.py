"""Where each parameter's optimizer state is: on the device, or offloaded."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from opbuild.deepcompile.sharding.params import Param, local, with_local

_ADAM_SLOTS = 2
_OFFLOADED = "_deepcompile_offloaded"


def is_offloaded(tensor: Tensor) -> bool:
    # By a mark, because on the CPU the device does not tell.
    return _OFFLOADED in vars(tensor)


def elementwise_keys(optimizer: Optimizer, parameter: Tensor) -> list[str]:
    """The entries of a parameter's state that have a value for each of its elements."""

    def form(value: object) -> object:
        return isinstance(value, Tensor) and (value.shape, getattr(value, "placements", None))

    state = optimizer.state.get(parameter, {})
    return [key for key, value in state.items() if form(value) == form(parameter)]


class OptimizerStates:
    def __init__(
        self, params: list[Param], allocate: Callable[[Tensor], Tensor], replan: Callable[[], None]
    ) -> None:
        self._params, self._allocate, self._replan = params, allocate, replan
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._seen: dict[int, int] = {}
        self._counted: dict[int, object] = {}
        self._offloaded_bytes = 0
        self.resident_bytes = 0
        self.moved_bytes = 0

    def expected_bytes(self, index: int) -> int:
        """Adam's, until an optimizer has stepped this parameter."""
        return self._seen.get(index, _ADAM_SLOTS * self._params[index].shard.nbytes)

    def host_buffer(self, like: Tensor) -> Tensor:
        """Room off the device for an entry, in the entry's own form."""
        buffer = with_local(like, self._allocate(local(like)))
        vars(buffer)[_OFFLOADED] = True
        return buffer

    def blank(self, index: int, dtype: torch.dtype, offloaded: bool) -> Tensor:
        """An element-wise entry of zeros."""
        param = self._params[index]
        entry = param.wrap(torch.zeros_like(param.shard, dtype=dtype))
        if offloaded:
            local(entry := self.host_buffer(entry)).zero_()
        return entry

    def entries(
        self, indices: Iterable[int], *only: Optimizer
    ) -> Iterator[tuple[int, dict[str, Any], str]]:
        for index, optimizer in itertools.product(indices, only or self._optimizers):
            for key in elementwise_keys(optimizer, self._params[index].parameter):
                yield index, optimizer.state[self._params[index].parameter], key

    @torch.inference_mode(False)  # an evaluation may change the plan, and training goes on
    def offload_first(self, count: int) -> None:
        """Move out the state of the first parameters. Others come back at their next step."""
        for _, state, key in self.entries(range(count)):
            if not is_offloaded(value := state[key]):
                state[key] = self.host_buffer(value)
                local(state[key]).copy_(local(value))
                self.resident_bytes -= local(value).nbytes
                self.moved_bytes += local(value).nbytes

    def _mark(self, optimizer: Optimizer) -> object:
        """Changes when the optimizer's state is loaded or extended, or any is moved."""
        return id(optimizer.state), len(optimizer.state), self.moved_bytes

    def may_be_offloaded(self, optimizer: Optimizer) -> bool:
        counted = self._counted.get(id(optimizer)) == self._mark(optimizer)
        return bool(self._offloaded_bytes if counted else optimizer.state)

    def observe(self, optimizer: Optimizer, stepped: list[int]) -> None:
        """Count the state as an optimizer has left it, and plan again if it is not as expected."""
        unchanged = self._counted.get(id(optimizer)) == self._mark(optimizer)
        if (
            stepped
            and unchanged
            and optimizer in self._optimizers
            and self._seen.keys() >= {*stepped}
        ):
            return
        self._optimizers.add(optimizer)
        self._counted[id(optimizer)] = self._mark(optimizer)
        before, self.resident_bytes = dict(self._seen), 0
        known = {*stepped, *before}
        for index in range(len(self._params)):
            values = [state[key] for _, state, key in self.entries([index])]
            self.resident_bytes += sum(
                local(value).nbytes for value in values if not is_offloaded(value)
            )
            if values or index in known:
                self._seen[index] = sum(local(value).nbytes for value in values)
        self._offloaded_bytes = sum(self._seen.values()) - self.resident_bytes
        if self._seen != before:
            self._replan()
