"""Drives one sharded model: tells the planner what runs, and the runtime what was agreed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from opbuild import _torch
from opbuild.deepcompile import runtime
from opbuild.deepcompile.errors import BudgetError
from opbuild.deepcompile.optim.state import OptimizerStates
from opbuild.deepcompile.planning import ladder
from opbuild.deepcompile.planning.footprint import Footprint
from opbuild.deepcompile.planning.meter import Meter
from opbuild.deepcompile.planning.planner import Planner
from opbuild.deepcompile.planning.timeline import Choice, ParamSizes, Run, Workload
from opbuild.deepcompile.sharding import calls
from opbuild.deepcompile.sharding.lookahead import Lookahead
from opbuild.deepcompile.sharding.lost_writes import LostWrites
from opbuild.deepcompile.sharding.params import Param
from opbuild.deepcompile.sharding.peers import Peers
from opbuild.deepcompile.sharding.settings import Settings
from opbuild.deepcompile.sharding.views import DTensorView, FlatView
from opbuild.errors import UnsupportedError

dc = torch.ops.dc

running: ContextVar[Engine | None] = ContextVar("running", default=None)
"""The engine whose model's forward this thread is in."""


class Engine:
    def __init__(
        self, model: nn.Module, params: list[Param], peers: Peers, settings: Settings
    ) -> None:
        self.model = weakref.ref(model)
        self.params, self.peers, self.settings = params, peers, settings
        self.split = split = params[0].split
        self.index_of = {id(t): i for i, p in enumerate(params) for t in (p.shard, p.parameter)}
        self.handle = handle = runtime.get_deepcompile_handle()
        name, across = (g.group_name if g else "" for g in (split.group, split.replica_group))
        self.id = handle.create_model(
            name, split.world, split.rank, settings.bucket_bytes, across, split.replicas
        )
        weakref.finalize(self, handle.destroy_model, self.id).atexit = False
        by_rows = split.mesh is not None
        for param in params:
            handle.register_param(self.id, param.shard, param.shape, param.dtype, by_rows)
        handle.set_prefetch(self.id, False)

        self._view = (DTensorView if by_rows else FlatView)(params, self)
        self._lookahead = Lookahead()
        self.states = OptimizerStates(params, handle.host_buffer, self.resize)
        self.choice = Choice()
        self.defers = self.holds_outputs = False  # what the training loop has been seen to do
        self._outputs_are_held: Callable[[], bool] = lambda: False
        self._boundary = True
        self._level = 0
        self._syncing = True
        self._in_forward = self._in_backward = self._stale = False
        self._trainable = [param.shard.requires_grad for param in params]
        self.lost_writes = LostWrites()
        self._meter = Meter(settings)
        copies = 2 if peers.backend == "gloo" else 1
        work = Workload(
            self._sizes(), (), split.world, settings.bucket_bytes, copies, split.replicas > 1
        )
        budget = settings.budget or self._meter.default_budget(peers.world)
        self.planner = Planner(work, budget, strict=settings.budget is not None)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "A sharded model cannot be copied or pickled.\n"
            "  Use opbuild.deepcompile.full_state_dict(model), or save_checkpoint()."
        )

    # Memory

    def _sizes(self) -> tuple[ParamSizes, ...]:
        sizes = []
        for index, param in enumerate(self.params):
            shard, trains = param.shard.nbytes, param.shard.requires_grad
            weight = param.shard.numel() * self.split.world * param.dtype.itemsize
            state = self.states.expected_bytes(index) * trains
            sizes.append(ParamSizes(shard, weight, shard * self.split.world * trains, state))
        return tuple(sizes)

    def _unaccounted(self) -> int:
        """The device memory that neither the runtime nor the optimizer holds."""
        if not self._meter.works:
            return 0
        live = self.handle.counters(self.id)
        ours = live.live_weight_bytes + live.live_staged_bytes + self._gradient_bytes()
        ours += sum(size.shard for size in self.planner.work.params) + self.states.resident_bytes
        return self._meter.allocated() - ours

    def _gradient_bytes(self) -> int:
        return sum(param.shard.nbytes for param in self.params if param.parameter.grad is not None)

    def resize(self) -> None:
        """Plan again after parameters were frozen or thawed, or their optimizer state was seen."""
        for param, trained in zip(self.params, self._trainable, strict=True):
            if param.shard.requires_grad != trained:
                param.rewrite_tables()
        self._trainable = [param.shard.requires_grad for param in self.params]
        self.planner.update(params=self._sizes())

    # Agreement

    def agree(self, what: str, detail: object = None) -> None:
        """Check that all ranks are at the same point, then follow the most frugal one's plan."""
        proposal = self.planner.proposal
        numbers = (proposal.level, -proposal.least, -self._stale)
        level, least, stale = self.peers.agree(what, detail, numbers)
        self._stale = False
        if stale:
            self.handle.drop_weights(self.id)
        if least:
            self.planner.start(training=False)
            raise BudgetError(self.planner.budget, -least)
        if level != self._level and not self._in_backward:
            self._follow(level)

    def _follow(self, level: int) -> None:
        handle, before = self.handle, self.choice
        self._level = level
        self.choice = choice = ladder.choice_at(level, len(self.params))
        handle.set_prefetch(self.id, choice.prefetch)
        for flag in (True, False):
            kept, deferred = (
                [self.params[i].shard for i in sorted(new - old if flag else old - new)]
                for new, old in ((choice.kept, before.kept), (choice.deferred, before.deferred))
            )
            handle.set_persistent(kept, flag)
            handle.set_deferred(deferred, flag)
        if before.deferred - choice.deferred:
            self._flush(deferred=False)
        self.states.offload_first(choice.offloaded_states)

    def _agree_on_graph(
        self, phase: str, order: Sequence[tuple[str, list[int]]], params: Mapping[int, int]
    ) -> None:
        steps = [(kind, [params[slot] for slot in slots]) for kind, slots in order]
        ends = (self.params[index].name for index in (steps[0][1][0], steps[-1][1][-1]))
        self.agree(f"a {phase} graph of {len(params)} parameters, {' to '.join(ends)}", steps)
        if (self._in_forward or self._in_backward) and (expected := self._lookahead.enter(steps)):
            shards = [self.params[index].shard for index in (expected[0], *expected[1])]
            self.handle.prefetch_after(shards[0], shards[1:])

    # Forward

    def forward(self, compiled: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = calls.told_apart(*calls.place_inputs((args, kwargs), self.settings))
        if self.is_running():
            return calls.call_compiled(compiled, args, kwargs)
        self._start_forward()
        self._in_forward, outer = True, running.set(self)
        try:
            result = calls.call_compiled(compiled, args, kwargs)
        except RuntimeError as error:
            calls.blame_buffers(error, self.model(), self.settings)
            raise
        finally:
            self._in_forward = False
            running.reset(outer)
        self.handle.end_forward(self.id)
        self.planner.finish(self._unaccounted, self.choice)
        self.agree("the end of the forward pass")
        self._offload()
        self._outputs_are_held = calls.watch_outputs(result)
        return result

    def is_running(self) -> bool:
        """Whether the caller is inside the model's forward pass, or in a backward pass."""
        return self._in_forward or self._backward_is_running()

    def _start_forward(self) -> None:
        self.lost_writes.check()
        training = torch.is_grad_enabled()
        self.planner.start(training)
        self._lookahead.start(training)
        written = self._view.refresh()
        if self._trainable != [param.shard.requires_grad for param in self.params]:
            self.resize()
        self._stale = self.handle.start_forward(self.id) or written
        accumulates = training and self._gradient_bytes() > 0
        self.planner.update(other=self._unaccounted(), accumulates=accumulates)

    def enter_forward(
        self, footprint: Footprint, params: Mapping[int, int], values: tuple[int, ...]
    ) -> None:
        run = Run(footprint, tuple(params.values()), values)
        if self._in_forward:
            self.planner.enter(run)
        elif self._backward_is_running():
            self._begin_backward()
            self.planner.recompute(run)
        if order := footprint.orders[0]:
            self._agree_on_graph("forward", order, params)
        if self._in_forward:
            self._offload()
        else:
            self.handle.set_offload(0, self.id)

    def _offload(self) -> None:
        count, first = self.planner.to_offload()
        self.handle.set_offload(count, self.id, first)

    def whole(self, param: Param) -> Tensor:
        """A parameter's values in its own dtype, whatever is kept. It is a collective."""
        if self.split.replicas > 1 and not param.is_replicated:
            return cast(Tensor, param.dtensor.detach().full_tensor())
        return self.peers.all_gather(param.shard.detach())[: param.numel].view(param.shape)

    def gather(self, index: int) -> Tensor:
        """One whole weight, for code that runs outside any graph."""
        param = self.params[index]
        if self._in_forward:
            self.planner.read_eagerly(index)
        elif not self._backward_is_running():
            self._stale = True  # nothing has checked the kept weights against their shards
        self.agree(f"a read of {param.name}")
        weight: Tensor = dc.wait_allgather(
            dc.allgather_param(param.shard, param.shape, param.dtype), param.shard
        )
        dc.release_param(weight, param.shard)
        self.lost_writes.watch(param.name, weight)
        return weight

    # Backward

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def _backward_is_running(self) -> bool:
        if self._in_backward and _torch.current_graph_task_id() == -1:
            self._in_backward = False  # it raised, so autograd never ran our callback
            self.handle.reset(self.id)
        return bool(_torch.current_graph_task_id() != -1)

    def _begin_backward(self) -> None:
        if self._in_backward:
            return
        unwanted = [] if _torch.is_checkpoint_valid() else self._unwanted_gradients()
        boundary = runtime.announce_backward(self._syncing)
        self._view.lend_gradients()
        self.handle.start_backward(boundary, self.id)
        self._lookahead.start("backward")
        self.defers |= not boundary
        self.holds_outputs |= self._outputs_are_held()
        self.handle.set_muted(unwanted)
        self._in_backward, self._boundary = True, boundary
        _torch.queue_callback(self._end_backward)

    def _unwanted_gradients(self) -> list[Tensor]:
        """Under `autograd.grad` or `backward(inputs=...)`, the shards that were not asked for."""
        shards: list[Tensor] = [param.shard for param in self.params if param.shard.requires_grad]
        try:
            edges = [torch.autograd.graph.get_gradient_edge(shard).node for shard in shards]
            wanted = [_torch.will_execute_node(node) for node in edges]
        except RuntimeError as error:
            raise UnsupportedError(
                "torch.autograd.grad() cannot return the gradient of a shard.\n"
                "  Call backward() and read .grad."
            ) from error
        return [shard for shard, asked in zip(shards, wanted, strict=True) if not asked]

    def enter_backward(self, footprint: Footprint, params: Mapping[int, int]) -> None:
        self._begin_backward()
        if order := footprint.orders[1]:
            self._agree_on_graph(self._backward_phase(), order, params)

    def _backward_phase(self) -> str:
        return "backward" if self._boundary else "no_sync() backward"

    def reduce(self, index: int, grad: Tensor) -> None:
        self._begin_backward()
        self.agree(f"the gradient of {self.params[index].name} in a {self._backward_phase()} pass")
        dc.reduce_grad(grad, self.params[index].shard)

    def _end_backward(self) -> None:
        self.agree(f"the end of a {self._backward_phase()} pass", self._staged_bytes())
        self.handle.end_backward(self.id)
        self._in_backward = False
        self._view.return_gradients(self.peers.world > 1 or self.defers)
        self.planner.finish_backward()
        if self._boundary:
            self._view.run_hooks()

    def _flush(self, deferred: bool) -> None:
        self._view.lend_gradients()
        self.handle.flush_grads(self.id, deferred)
        self._view.return_gradients(self.peers.world > 1 or self.defers)

    def _staged_bytes(self) -> int:
        return self.handle.counters(self.id).live_staged_bytes

    def finish_gradients(self, what: str) -> None:
        """Reduce whatever `no_sync()` has left waiting, so that `.grad` is complete."""
        self._backward_is_running()
        self.lost_writes.check()
        staged = self._staged_bytes()
        self.agree(what, staged)
        if staged:
            self._flush(deferred=True)
        else:
            self.handle.flush_grads(self.id)
