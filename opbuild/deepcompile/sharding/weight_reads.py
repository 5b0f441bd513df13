"""Make `module.weight` give the whole weight, while `module.parameters()` gives the shard.

After `fully_shard` that holds inside a forward pass. Outside one, both give the DTensor.
"""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor, nn

from opbuild import _torch
from opbuild.deepcompile.sharding.lost_writes import mark_gathered
from opbuild.deepcompile.sharding.params import SHARDS, Param
from opbuild.deepcompile.sharding.registry import ENGINE, LENT, locate, param_of

Weight = tuple[str, tuple[int, ...], torch.dtype]


_printing = ContextVar("printing", default=False)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor) -> Tensor:
        ctx.engine, ctx.index = locate(shard)
        ctx.set_materialize_grads(False)
        weight: Tensor = ctx.engine.gather(ctx.index)
        return weight

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> None:
        if grad is not None:
            ctx.engine.reduce(ctx.index, grad)


def _is_in_a_forward() -> bool:
    """Any module's: a part of the model may be called by itself, as an encoder is."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name in ("forward", "_call_impl") for frame, _ in frames)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _read_eagerly(module: nn.Module, name: str) -> Any:
    parameter = module._parameters[name]
    if parameter is None or _printing.get() or LENT in vars(parameter):
        return parameter
    shard: Tensor = parameter
    if SHARDS in vars(module):
        if not (vars(module)[ENGINE].is_running() or _is_in_a_forward()):
            return parameter
        shard = param_of(parameter).shard.requires_grad_(parameter.requires_grad)
    return mark_gathered(_Gather.apply(shard), parameter)  # type: ignore[no-untyped-call]


def _gathering_property(
    table: str, name: str, shape: tuple[int, ...], dtype: torch.dtype
) -> property:
    def read(module: nn.Module) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.ops.opbuild_dc.gather(getattr(module, table)[name], shape, dtype)
        return _read_eagerly(module, name)

    _torch.skip_code(read.__code__)  # traced as part of its caller, never as a graph of its own
    return property(read)


def same_name_subclass(base: Any, **members: Any) -> type[nn.Module]:
    """Libraries look classes up by name: transformers does, to collect hidden states."""

    @functools.wraps(base.__init__)
    def construct(module: Any, /, *args: Any, **kwargs: Any) -> None:
        module.__class__ = base  # `type(sharded)(...)` makes an ordinary module
        base.__init__(module, *args, **kwargs)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (base,), members | names | {"__init__": construct})


@functools.cache
def _sharded_class(base: Any, table: str, weights: tuple[Weight, ...]) -> type[nn.Module]:
    """Like modules get one class, so that they can share compiled graphs."""

    def extra_repr(module: nn.Module) -> str:
        # Many modules look at their weights here, and one rank alone may print the model.
        before = _printing.set(True)
        try:
            return str(base.extra_repr(module))
        finally:
            _printing.reset(before)

    members = {weight[0]: _gathering_property(table, *weight) for weight in weights}
    return same_name_subclass(base, extra_repr=extra_repr, **members)


def gather_on_read(module: nn.Module, params: Mapping[str, Param]) -> None:
    table = "_parameters"
    if any(param.dtensor is not None for param in params.values()):
        table, vars(module)[SHARDS] = SHARDS, {name: p.shard for name, p in params.items()}
    weights = tuple((name, param.shape, param.dtype) for name, param in params.items())
    module.__class__ = _sharded_class(cast(Any, type(module)), table, weights)
