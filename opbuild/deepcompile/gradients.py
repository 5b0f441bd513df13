"""Norms of gradients that are spread over ranks."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from opbuild import _torch
from opbuild.deepcompile.directory import engine_of
from opbuild.errors import InputError

if TYPE_CHECKING:
    from opbuild.deepcompile.engine import Engine

_SCALINGS = (Tensor.mul, Tensor.div, Tensor.__truediv__, torch.mul, torch.div)


class ShardGrad(Tensor):
    """A shard's gradient. It is a plain tensor, but for the two functions by which
    `torch.nn.utils.clip_grad_norm_` takes norms: those give the norm of the whole gradient.
    Otherwise each rank would silently clip by a different, smaller norm. A scaled copy is one
    too, because `p.grad = p.grad / n` often comes before the clip."""

    engine: weakref.ref[Engine]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with _torch.DisableTorchFunctionSubclass():
            if func is not torch.linalg.vector_norm and func is not _torch.foreach_norm:
                result = func(*args, **kwargs)
                if func in _SCALINGS and type(result) is Tensor and _is_scaling(args):
                    result.__class__ = cls
                    result.engine = args[0].engine  # type: ignore[attr-defined]
                return result
            single = func is torch.linalg.vector_norm
            grads = [args[0]] if single else args[0]
            engines = [grad.engine() if isinstance(grad, cls) else None for grad in grads]
            for engine in filter(None, dict.fromkeys(engines)):
                engine.finish_gradients("the norm of a gradient")
            local = func(*args, **kwargs)
            order = args[1] if len(args) > 1 else kwargs.get("ord", 2)
            norms = [
                _across_ranks(engine, norm, order) if engine else norm
                for engine, norm in zip(engines, [local] if single else local, strict=True)
            ]
            return norms[0] if single else norms

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def _is_scaling(args: Sequence[Any]) -> bool:
    return len(args) == 2 and isinstance(args[0], ShardGrad) and not getattr(args[1], "ndim", 0)


def _across_ranks(engine: Engine, norm: Tensor, order: float) -> Tensor:
    norms = engine.peers.all_gather(norm.reshape(1))
    whole: Tensor = norms.sum() if order == 0 else torch.linalg.vector_norm(norms, order)
    return whole.reshape(norm.shape)


def mark_gradients(engine: Engine) -> None:
    """Make ShardGrads of the gradients that the runtime has just created."""
    if engine.peers.world == 1 and not engine.defers:
        return
    for param in engine.params:
        grad = param.shard.grad
        if type(grad) is Tensor:
            grad.__class__ = ShardGrad
            grad.engine = weakref.ref(engine)  # type: ignore[attr-defined]


def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale all gradients so that their norm over every rank is at most `max_norm`.

    Returns the norm before clipping. torch's own function gives the same result on a sharded
    model, with one collective for each parameter where this has one in all.
    """
    engine = engine_of(model)
    if not float(max_norm) >= 0 or not 0 < float(norm_type) <= math.inf:
        raise InputError(
            f"max_norm={max_norm} must not be negative, and norm_type={norm_type} must be positive."
        )
    engine.finish_gradients("clip_grad_norm_()")
    shards = [param.shard for param in engine.params]
    with torch.no_grad(), _torch.DisableTorchFunctionSubclass():
        grads = [shard.grad for shard in shards if shard.grad is not None]
        local = torch.zeros((), device=engine.settings.device)
        if grads:
            norms = _torch.foreach_norm(grads, float(norm_type))
            local = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
        total = _across_ranks(engine, local.float(), float(norm_type))
        if grads:
            _torch.foreach_mul_(grads, (max_norm / (total + 1e-6)).clamp(max=1.0))
    return total
