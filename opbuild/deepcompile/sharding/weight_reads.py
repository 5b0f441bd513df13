"""Make `module.weight` give the whole weight, while `module.parameters()` gives the shard."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor, nn

from opbuild import _torch
from opbuild.deepcompile.sharding.registry import locate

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


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _read_eagerly(shard: Tensor) -> Any:
    return shard if _printing.get() else _Gather.apply(shard)  # type: ignore[no-untyped-call]


def _gathering_property(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> property:
    def read(module: nn.Module) -> Any:
        shard = module._parameters[name]
        if torch.compiler.is_dynamo_compiling():
            return torch.ops.opbuild_dc.gather(shard, shape, dtype)
        return _read_eagerly(shard)

    _torch.skip_code(read.__code__)  # traced as part of its caller, never as a graph of its own
    return property(read)


@functools.cache
def _sharded_class(base: Any, weights: tuple[Weight, ...]) -> type[nn.Module]:
    """Like modules get one class, so that they can share compiled graphs."""

    def extra_repr(module: nn.Module) -> str:
        # Many modules look at their weights here, and one rank alone may print the model.
        before = _printing.set(True)
        try:
            return str(base.extra_repr(module))
        finally:
            _printing.reset(before)

    members: dict[str, Any] = {weight[0]: _gathering_property(*weight) for weight in weights}
    # Libraries look classes up by name: transformers does, to collect hidden states.
    members.update(
        __module__=base.__module__, __qualname__=base.__qualname__, extra_repr=extra_repr
    )
    return type(base.__name__, (base,), members)


def gather_on_read(module: nn.Module, weights: Iterable[Weight]) -> None:
    module.__class__ = _sharded_class(cast(Any, type(module)), tuple(weights))
