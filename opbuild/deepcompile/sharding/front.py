"""`fully_shard` and `shard`: turn a model into one that trains across ranks."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from opbuild.deepcompile.integrations.adapt import adapt
from opbuild.deepcompile.optim import step
from opbuild.deepcompile.runtime import get_deepcompile_handle, require_torch
from opbuild.deepcompile.sharding import settings
from opbuild.deepcompile.sharding.backend import Backend
from opbuild.deepcompile.sharding.blocks import compile_blocks, find_blocks, is_stack
from opbuild.deepcompile.sharding.collective_guard import guard_collectives
from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.materialize import make_shards
from opbuild.deepcompile.sharding.mesh import (
    Split,
    check_mesh,
    default_mesh,
    group_of_all,
    split_of,
)
from opbuild.deepcompile.sharding.params import Param, check_device, find_params
from opbuild.deepcompile.sharding.peers import Peers, default_group
from opbuild.deepcompile.sharding.registry import ENGINE, SUPERSEDED, engine_of, is_shard, register
from opbuild.deepcompile.sharding.startup import warm_up_inductor
from opbuild.deepcompile.sharding.state_dict import cut_whole_tensors, label_shards
from opbuild.deepcompile.sharding.views import show_as_dtensor
from opbuild.deepcompile.sharding.weight_reads import gather_on_read
from opbuild.errors import InputError
from opbuild.plugin.selection import get_accelerator
from opbuild.units import parse_bytes

Model = TypeVar("Model", bound=nn.Module)


def fully_shard(
    model: Model,
    *,
    mesh: DeviceMesh | None = None,
    backend: str = "inductor",
    memory_budget: int | float | str | None = None,
    compute_dtype: torch.dtype | None = None,
    cast_inputs: bool = True,
    init: Callable[[nn.Module], object] | None = None,
    bucket_size: int | str | None = None,
    timeout: float | timedelta = 600,
) -> Model:
    """Shard a model over ranks and compile it, in place. Returns the model.

    Its parameters and their gradients become DTensors that are split on dimension 0.

    Args:
        model: On any device, `meta` included. Every rank gets the first rank's values.
        mesh: The ranks, by default all. Of two dimensions, the first replicates.
        backend: "inductor", or "eager" to run the same passes without generating kernels.
        memory_budget: The most device memory that a rank may allocate, such as "40GiB". Without
            one, most of the free memory is used and nothing is offloaded.
        compute_dtype: `torch.bfloat16` computes in it, over shards that keep their own dtype.
        cast_inputs: Whether floating-point inputs are cast to `compute_dtype` too.
        init: Called with each module to fill its meta tensors, in place of `reset_parameters`.
        bucket_size: How much one collective carries. The default follows the model's size.
        timeout: How many seconds a rank waits for the others. Compiling counts.
    """
    params, chosen = _check(model, backend, memory_budget, compute_dtype, cast_inputs, bucket_size)
    patience, accelerator = settings.parse_timeout(timeout), chosen.accelerator
    if mesh is None:
        default_group(accelerator, patience)
        mesh = default_mesh(
            accelerator.device_type, accelerator.communication_backend_name(), patience
        )
    check_mesh(mesh, accelerator.device_type)
    _shard(model, params, chosen, group_of_all(mesh), mesh, init, patience)
    return model


def shard(
    model: Model,
    *,
    group: dist.ProcessGroup | None = None,
    backend: str = "inductor",
    memory_budget: int | float | str | None = None,
    compute_dtype: torch.dtype | None = None,
    cast_inputs: bool = True,
    init: Callable[[nn.Module], object] | None = None,
    bucket_size: int | str | None = None,
    timeout: float | timedelta = 600,
) -> Model:
    """Like `fully_shard`, but each parameter becomes a plain, flat tensor: this rank's part.

    `group` is the ranks. The default is all of them, or this process alone if there is no group.
    """
    params, chosen = _check(model, backend, memory_budget, compute_dtype, cast_inputs, bucket_size)
    patience = settings.parse_timeout(timeout)
    group = default_group(chosen.accelerator, patience) if group is None else group
    _shard(model, params, chosen, group, None, init, patience)
    return model


def _check(
    model: nn.Module,
    backend: str,
    memory_budget: object,
    compute_dtype: torch.dtype | None,
    cast_inputs: bool,
    bucket_size: object,
) -> tuple[list[Param], settings.Settings]:
    if not isinstance(model, nn.Module):
        raise InputError(f"Sharding takes a torch.nn.Module, not a {type(model).__name__}.")
    require_torch()
    settings.check_backend(backend)
    settings.check_compute_dtype(compute_dtype)
    if not isinstance(cast_inputs, bool):
        raise InputError(f"cast_inputs={cast_inputs!r} must be True or False.")
    budget = None if memory_budget is None else parse_bytes(memory_budget, "memory_budget")
    if taken := next((name for name, p in model.named_parameters() if is_shard(p)), None):
        raise InputError(f"'{taken}' is already sharded. Shard once, and the whole model.")
    params = find_params(model, compute_dtype)
    bucket_bytes = settings.default_bucket_bytes(sum(p.numel * p.dtype.itemsize for p in params))
    if bucket_size is not None:
        bucket_bytes = parse_bytes(bucket_size, "bucket_size")
    get_deepcompile_handle()
    return params, settings.Settings(
        get_accelerator(), backend, budget, compute_dtype, bucket_bytes, cast_inputs
    )


def _shard(
    model: nn.Module,
    params: list[Param],
    chosen: settings.Settings,
    group: dist.ProcessGroup | None,
    mesh: DeviceMesh | None,
    init: Callable[[nn.Module], object] | None,
    timeout: timedelta,
) -> None:
    check_device(params, chosen.device)
    if chosen.backend == "inductor" and chosen.device.type != "cpu":
        warm_up_inductor()
    peers = Peers(group, chosen.device, timeout)
    split = Split(group, peers.rank, peers.world) if mesh is None else split_of(mesh)
    for param in params:
        param.split = split
    _agree_on_model(model, params, peers, chosen)
    stacks, blocks = find_blocks(model)
    make_shards(model, params, peers, chosen.device, init)
    for param in params if mesh is not None else ():
        show_as_dtensor(param)
        vars(param.shard)[SUPERSEDED] = True  # an optimizer that was made earlier holds it
    _install(model, Engine(model, params, peers, chosen), stacks, blocks)


def _agree_on_model(
    model: nn.Module, params: list[Param], peers: Peers, chosen: settings.Settings
) -> None:
    split = params[0].split
    call = f"fully_shard(mesh of {split.replicas} x {split.world}, " if split.mesh else "shard("
    peers.agree(
        f"{call}memory_budget={chosen.budget}, backend={chosen.backend!r}, "
        f"compute_dtype={chosen.compute_dtype}, bucket_size={chosen.bucket_bytes}) of a model with "
        f"{sum(param.numel for param in params):,} parameters in {len(params)} tensors",
        [
            (name, tuple(tensor.shape), tensor.dtype, tensor.requires_grad)
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        ],
    )


def _install(
    model: nn.Module, engine: Engine, stacks: list[nn.Module], blocks: dict[nn.Module, str]
) -> None:
    owned: dict[nn.Module, dict[str, Param]] = {}
    for param in engine.params:
        for module, attribute in param.owners:
            owned.setdefault(module, {})[attribute] = param
    for module, params in owned.items():
        gather_on_read(module, params)
        module.register_load_state_dict_pre_hook(cut_whole_tensors)
        module.register_state_dict_post_hook(label_shards)
    for module in (*owned, *blocks):
        vars(module)[ENGINE] = engine

    compile_blocks(stacks, blocks, _backend(engine), trains_bare=engine.split.mesh is not None)
    _drive(model, engine, model.forward)


def _backend(engine: Engine) -> Backend:
    chosen = engine.settings
    return Backend(chosen.backend, chosen.device, chosen.bucket_bytes, chosen.budget is not None)


def _drive(model: nn.Module, engine: Engine, original: Callable[..., Any]) -> None:
    """Send the model's calls through its engine."""
    register(engine)
    compiled = original if is_stack(model) else torch.compile(original, backend=_backend(engine))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(*args: Any, **kwargs: Any) -> Any:
        return engine.forward(compiled, args, kwargs)

    # Callers such as transformers' generate() read the signature of forward.
    functools.update_wrapper(forward, original, updated=())
    vars(model).update({ENGINE: engine, "forward": forward})
    if not hasattr(model, "no_sync"):
        vars(model)["no_sync"] = engine.no_sync
    if engine.split.mesh is not None:
        vars(model)["__deepcopy__"] = functools.partial(_deep_copy, model, original)
    elif engine.split.world > 1:
        guard_collectives()
    step.watch_optimizers()
    adapt(model)


def _deep_copy(model: nn.Module, original: Any, memo: dict[int, Any]) -> nn.Module:
    """A second sharded model with the same settings, as AveragedModel makes on every rank."""
    engine, state = engine_of(model), dict(vars(model))
    peers = Peers(engine.peers.group, engine.settings.device, engine.peers.timeout)
    params = []
    for param in engine.params:
        shard = nn.Parameter(param.shard.detach().clone(), param.dtensor.requires_grad)
        vars(shard).update(vars(param.dtensor))
        params.append(twin := replace(param, shard=shard, owners=[]))
        show_as_dtensor(twin)
        memo[id(param.shard)], memo[id(param.dtensor)] = twin.shard, twin.dtensor
    # Empty until the modules are copied, which all refer to it.
    second = memo[id(engine)] = Engine.__new__(Engine)
    clone = memo[id(model)] = type(model).__new__(type(model))
    del state["forward"], state["__deepcopy__"]
    if state.get("no_sync") == engine.no_sync:
        del state["no_sync"]
    vars(clone).update(copy.deepcopy(state, memo))
    for param, twin in zip(engine.params, params, strict=True):
        twin.owners = copy.deepcopy(param.owners, memo)
    Engine.__init__(second, clone, params, peers, engine.settings)
    _drive(clone, second, copy.deepcopy(original, memo))
    return clone


def no_sync(model: nn.Module) -> AbstractContextManager[None]:
    """Inside this context, a backward pass may leave gradients unreduced until one outside it.

    Use it for all but the last micro-batch of a step. `model.no_sync()` is the same.
    """
    return engine_of(model).no_sync()
