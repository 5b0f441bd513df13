"""`shard`: turn a model into one that trains across ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from opbuild.deepcompile.optim import step
from opbuild.deepcompile.runtime import get_deepcompile_handle, require_torch
from opbuild.deepcompile.sharding import settings
from opbuild.deepcompile.sharding.backend import Backend
from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.materialize import make_shards
from opbuild.deepcompile.sharding.params import Param, check_device, find_params
from opbuild.deepcompile.sharding.peers import Peers, default_group
from opbuild.deepcompile.sharding.registry import ENGINE, engine_of, is_shard, register
from opbuild.deepcompile.sharding.state_dict import cut_whole_tensors, label_shards
from opbuild.deepcompile.sharding.weight_reads import gather_on_read
from opbuild.errors import InputError
from opbuild.plugin.selection import get_accelerator
from opbuild.units import parse_bytes

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    *,
    group: dist.ProcessGroup | None = None,
    backend: str = "inductor",
    memory_budget: int | float | str | None = None,
    compute_dtype: torch.dtype | None = None,
    init: Callable[[nn.Module], object] | None = None,
    bucket_size: int | str | None = None,
    timeout: float | timedelta = 600,
) -> Model:
    """Shard a model's parameters over ranks and compile it, in place. Returns the model.

    Args:
        model: On any device, `meta` included. Every rank gets the first rank's values.
        group: The ranks. The default is all of them, or this process alone if there is no group.
        backend: "inductor", or "eager" to run the same passes without generating kernels.
        memory_budget: The most device memory that a rank may allocate, such as "40GiB". Without
            one, most of the free memory is used and nothing is offloaded.
        compute_dtype: `torch.bfloat16` computes in it, over shards that keep their own dtype.
        init: Called with each module to fill its meta tensors, in place of `reset_parameters`.
        bucket_size: How much one collective carries. The default follows the model's size.
        timeout: How many seconds a rank waits for the others. Compiling counts.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"shard() takes a torch.nn.Module, not a {type(model).__name__}.")
    require_torch()
    settings.check_backend(backend)
    settings.check_compute_dtype(compute_dtype)
    patience = settings.parse_timeout(timeout)
    budget = None if memory_budget is None else parse_bytes(memory_budget, "memory_budget")
    if taken := next((name for name, p in model.named_parameters() if is_shard(p)), None):
        raise InputError(f"'{taken}' is already sharded. Call shard() once, on the whole model.")
    params = find_params(model, compute_dtype)
    bucket_bytes = settings.default_bucket_bytes(sum(p.numel * p.dtype.itemsize for p in params))
    if bucket_size is not None:
        bucket_bytes = parse_bytes(bucket_size, "bucket_size")
    get_deepcompile_handle()

    accelerator = get_accelerator()
    group = default_group(accelerator, patience) if group is None else group
    device = torch.empty(0, device=accelerator.current_device_name()).device
    check_device(params, device)
    peers = Peers(group, device, patience)
    chosen = settings.Settings(accelerator, device, backend, budget, compute_dtype, bucket_bytes)
    _agree_on_model(model, params, peers, chosen)

    make_shards(model, params, peers, device, init)
    _install(model, Engine(model, params, peers, chosen))
    return model


def _agree_on_model(
    model: nn.Module, params: list[Param], peers: Peers, chosen: settings.Settings
) -> None:
    peers.agree(
        f"shard(memory_budget={chosen.budget}, backend={chosen.backend!r}, "
        f"compute_dtype={chosen.compute_dtype}, bucket_size={chosen.bucket_bytes}) of a model with "
        f"{sum(param.numel for param in params):,} parameters in {len(params)} tensors",
        [
            (name, tuple(tensor.shape), tensor.dtype, tensor.requires_grad, tensor.is_meta)
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        ],
    )


def _install(model: nn.Module, engine: Engine) -> None:
    register(engine)
    owned: dict[nn.Module, dict[str, Param]] = {}
    for param in engine.params:
        for module, attribute in param.owners:
            owned.setdefault(module, {})[attribute] = param
    for module, params in owned.items():
        gather_on_read(module, [(name, p.shape, p.dtype) for name, p in params.items()])
        module.register_load_state_dict_pre_hook(cut_whole_tensors)
        module.register_state_dict_post_hook(label_shards)
        vars(module)[ENGINE] = engine

    chosen = engine.settings
    backend = Backend(chosen.backend, chosen.device, chosen.bucket_bytes, chosen.budget is not None)
    original = model.forward
    compiled = torch.compile(original, backend=backend)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(*args: Any, **kwargs: Any) -> Any:
        return engine.forward(compiled, args, kwargs)

    # Callers such as transformers' generate() read the signature of forward.
    functools.update_wrapper(forward, original, updated=())
    vars(model).update({ENGINE: engine, "forward": forward})
    if not hasattr(model, "no_sync"):
        vars(model)["no_sync"] = engine.no_sync
    step.watch_optimizers()


def no_sync(model: nn.Module) -> AbstractContextManager[None]:
    """Inside this context, a backward pass may leave gradients unreduced until one outside it.

    Use it for all but the last micro-batch of a step. `model.no_sync()` is the same.
    """
    return engine_of(model).no_sync()
