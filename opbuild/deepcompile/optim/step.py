"""Lets a stock optimizer step a sharded model, through torch's optimizer hooks.

Within a budget, the step runs a chunk of parameters at a time. That bounds the optimizer's
temporaries, and lets offloaded state stream through the device: while one chunk is updated, the
next arrives and the last leaves.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opbuild.deepcompile.optim.state import is_offloaded
from opbuild.deepcompile.optim.whole import is_adafactor, needs_whole, step_whole
from opbuild.deepcompile.planning.timeline import step_chunks
from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.params import Param, local, with_local
from opbuild.deepcompile.sharding.registry import (
    SUPERSEDED,
    find_engine,
    is_shard,
    locate,
    param_of,
)
from opbuild.errors import InputError, UnsupportedError

_ELEMENTWISE: tuple[type[Optimizer], ...] = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.Adadelta,
    optim.Adagrad,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
)
# By name, to catch other libraries' versions too. Each uses a whole tensor's shape or norm.
_NOT_ELEMENTWISE = re.compile(r"(?i)(adafactor|muon|lamb|lars|shampoo|soap|novograd)(optimizer)?$")
_NEVER_SHARDED = re.compile(r"(?i)(lbfgs|sparseadam)(optimizer)?$")
_HIDDEN = "_deepcompile_hidden_params"


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_adopt)


def _params(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def shards_by_engine(optimizer: Optimizer) -> dict[Engine, list[int]]:
    found: dict[Engine, list[int]] = {}
    for engine, index in map(locate, filter(is_shard, _params(optimizer))):
        found.setdefault(engine, []).append(index)
    return found


def _adopt(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Put our hooks closest to the step, so that the user's own see the optimizer as it is."""
    before: Any = optimizer._optimizer_step_pre_hooks  # both are OrderedDicts
    after: Any = optimizer._optimizer_step_post_hooks
    if _before_step not in before.values():
        _check_made_in_time(optimizer)
        if not shards_by_engine(optimizer):
            return
        _check_kind(optimizer)
        optimizer.register_step_pre_hook(_before_step)
        after.move_to_end(optimizer.register_step_post_hook(_after_step).id, last=False)
    before.move_to_end(next(key for key, hook in before.items() if hook is _before_step))


def _check_made_in_time(optimizer: Optimizer) -> None:
    for param in _params(optimizer):
        if SUPERSEDED in vars(param):
            problem = "parameters that sharding has replaced"
        elif is_shard(param) and any(
            isinstance(value, Tensor)
            and value.dim()
            and param.shape != value.shape == param_of(param).shape
            for value in optimizer.state.get(param, {}).values()
        ):
            problem = "state for whole parameters, which are now shards"
        else:
            continue
        raise InputError(
            f"This {type(optimizer).__name__} holds {problem}.\n"
            "  Create the optimizer after shard() or fully_shard(). "
            "Resume it with load_checkpoint()."
        )


def _check_all_sharded(engine: Engine) -> None:
    model = engine.model()
    for name, param in model.named_parameters() if model is not None else ():
        if param.grad is not None and find_engine(param) is None:
            raise UnsupportedError(
                f"'{name}' was added after shard(), so its gradient is not averaged over ranks.\n"
                "  Add or replace layers and adapters before shard()."
            )


def _check_kind(optimizer: Optimizer) -> None:
    names = [base.__name__ for base in type(optimizer).__mro__]
    if any(map(_NEVER_SHARDED.search, names)):
        why, instead = "it needs the whole model at once, or sparse gradients", ""
    elif any(map(_NOT_ELEMENTWISE.search, names)) and any(
        engine.split.mesh is None for engine in shards_by_engine(optimizer)
    ):
        why = "it needs whole tensors, and a rank holds flat parts of them"
        instead = "fully_shard(), whose parameters keep their shapes, or "
    else:
        return
    raise UnsupportedError(
        f"{names[0]} is not element-wise: {why}.\n  Use {instead}an optimizer such as AdamW or SGD."
    )


def can_step_in_chunks(optimizer: Optimizer) -> bool:
    """Others may count steps for a whole group, so they must be called once."""
    step = inspect.unwrap(type(optimizer).step)
    known = (*_ELEMENTWISE, getattr(optim, "Muon", optim.SGD))
    return is_adafactor(optimizer) or any(step is inspect.unwrap(kind.step) for kind in known)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    replaced = None
    if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is not None:
        with torch.enable_grad():
            loss = closure()
        others = {key: value for key, value in kwargs.items() if key != "closure"}
        replaced = (args[0], lambda: loss, *args[2:]), others
    engines = shards_by_engine(optimizer)
    for engine in engines:
        _check_all_sharded(engine)
        engine.finish_gradients(f"{type(optimizer).__name__}.step()")
        engine.handle.drop_weights(engine.id)
    budgeted = {engine: indices for engine, indices in engines.items() if engine.planner.strict}
    if not can_step_in_chunks(optimizer):
        if any(min(indices) < e.choice.offloaded_states for e, indices in budgeted.items()):
            raise UnsupportedError(
                f"memory_budget needs optimizer state offloaded, which {type(optimizer).__name__} "
                "does not allow.\n  Raise the budget, or use one of torch.optim's own optimizers."
            )
    elif _wholes(optimizer, _params(optimizer)) or not _needs_no_chunks(optimizer, budgeted):
        for engine, indices in budgeted.items():
            _ChunkedStep(optimizer, engine).run(indices)
        if rest := [p for p in _params(optimizer) if find_engine(p) not in budgeted]:
            _step_only(optimizer, rest)
        # torch runs the step next, and must find nothing left to do.
        vars(optimizer)[_HIDDEN] = _narrow(optimizer, [])
    return replaced


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _restore(optimizer, vars(optimizer).pop(_HIDDEN, ()))
    for engine, indices in shards_by_engine(optimizer).items():
        stepped = [index for index in indices if engine.params[index].parameter.grad is not None]
        engine.states.observe(optimizer, stepped)


def _needs_no_chunks(optimizer: Optimizer, engines: Collection[Engine]) -> bool:
    """A fused step has no temporaries, so only offloaded state would call for chunks."""
    fused = all(group.get("fused") for group in optimizer.param_groups)
    return (fused or not engines) and not any(
        engine.choice.offloaded_states or engine.states.may_be_offloaded(optimizer)
        for engine in engines
    )


def _narrow(optimizer: Optimizer, shards: Sequence[Tensor]) -> list[list[Tensor]]:
    """Leave only these in the optimizer's groups. Returns what the groups held."""
    wanted, held = set(map(id, shards)), [group["params"] for group in optimizer.param_groups]
    _restore(optimizer, [[param for param in params if id(param) in wanted] for params in held])
    return held


def _restore(optimizer: Optimizer, held: Sequence[list[Tensor]]) -> None:
    for group, params in zip(optimizer.param_groups, held, strict=False):
        group["params"] = params


def _wholes(optimizer: Optimizer, params: Sequence[Tensor]) -> list[Param]:
    ours = map(param_of, filter(is_shard, params))
    return [param for param in ours if needs_whole(optimizer, param)]


def _step_only(optimizer: Optimizer, shards: Sequence[Tensor]) -> None:
    step = type(optimizer).step
    while getattr(step, "hooked", False):  # the hooks are already running
        step = step.__wrapped__  # type: ignore[attr-defined]
    wholes = _wholes(optimizer, shards)
    apart = {id(param.parameter) for param in wholes}
    held = _narrow(optimizer, [shard for shard in shards if id(shard) not in apart])
    try:
        step(optimizer)
        for param in wholes:
            _restore(optimizer, held)
            _narrow(optimizer, [param.parameter])
            step_whole(optimizer, param, step)
    finally:
        _restore(optimizer, held)


class _ChunkedStep:
    """Device buffers all belong to the compute stream, and are held until it has waited."""

    def __init__(self, optimizer: Optimizer, engine: Engine) -> None:
        self.optimizer, self.engine = optimizer, engine
        self.accelerator, self.device = engine.settings.accelerator, engine.settings.device
        self.compute = self.accelerator.current_stream()
        self.inbound, self.outbound = _streams(self.accelerator, self.device)
        self.homes: dict[tuple[int, str], Tensor] = {}

    def run(self, indices: Sequence[int]) -> None:
        params, work = self.engine.params, self.engine.planner.work
        due = {index for index in indices if params[index].parameter.grad is not None}
        planned = step_chunks(work.params, work.bucket_bytes // work.world)
        planned.append(sorted(due.difference(*planned)))  # frozen since their backward pass
        chunks = [chunk for whole in planned if (chunk := [i for i in whole if i in due])]
        leaving: list[Tensor] = []
        try:
            if chunks:
                self._fetch(chunks[0])
            for chunk, following in zip(chunks, [*chunks[1:], []], strict=False):
                self.compute.wait_stream(self.inbound)
                self._fetch(following)
                _step_only(self.optimizer, [params[index].parameter for index in chunk])
                if leaving:
                    self.compute.wait_stream(self.outbound)
                leaving = self._send(chunk)
        finally:
            # The user may read the state on the host as soon as step() returns.
            self.compute.wait_stream(self.inbound)
            self.outbound.synchronize()

    def _copy(self, stream: Any, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        if pairs:
            stream.wait_stream(self.compute)
            with self.accelerator.stream(stream):
                for target, source in pairs:
                    local(target).copy_(local(source), non_blocking=True)
                    self.engine.states.moved_bytes += local(source).nbytes

    def _fetch(self, chunk: Sequence[int]) -> None:
        pairs = []
        for index, state, key in self.engine.states.entries(chunk, self.optimizer):
            if is_offloaded(home := state[key]):
                self.homes[index, key] = home
                room = torch.empty(local(home).numel(), dtype=home.dtype, device=self.device)
                state[key] = with_local(home, room)
                pairs.append((state[key], home))
        self._copy(self.inbound, pairs)

    def _send(self, chunk: Sequence[int]) -> list[Tensor]:
        pairs = []
        for index, state, key in self.engine.states.entries(chunk, self.optimizer):
            if index < self.engine.choice.offloaded_states:
                value, home = state[key], self.homes.get((index, key))
                state[key] = self.engine.states.host_buffer(value) if home is None else home
                pairs.append((state[key], value))
        self._copy(self.outbound, pairs)
        return [value for _, value in pairs]


@functools.cache
def _streams(accelerator: Any, device: torch.device) -> tuple[Any, Any]:
    return accelerator.Stream(), accelerator.Stream()
