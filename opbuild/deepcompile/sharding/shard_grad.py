"""The gradient of a flat shard."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.deepcompile.sharding.peers import Peers

_SCALINGS = (Tensor.mul, Tensor.div, Tensor.__truediv__, torch.mul, torch.div)


class Owner(Protocol):
    peers: Peers

    def finish_gradients(self, what: str) -> None: ...


class ShardGrad(Tensor):
    """A shard's gradient. It is a plain tensor, but for the two functions by which
    `torch.nn.utils.clip_grad_norm_` takes norms: those give the norm of the whole gradient.
    Otherwise each rank would silently clip by a different, smaller norm. A scaled copy is one
    too, because `p.grad = p.grad / n` often comes before the clip."""

    engine: weakref.ref[Owner]

    @classmethod
    def mark(cls, grad: Any, engine: Owner | None) -> None:
        if type(grad) is Tensor and engine is not None:
            grad.__class__, vars(grad)["engine"] = cls, weakref.ref(engine)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with _torch.DisableTorchFunctionSubclass():
            if func is not torch.linalg.vector_norm and func is not _torch.foreach_norm:
                result = func(*args, **kwargs)
                if func in _SCALINGS and _is_scaling(args):
                    cls.mark(result, args[0].engine())
                return result
            single = func is torch.linalg.vector_norm
            grads = [args[0]] if single else args[0]
            engines = [grad.engine() if isinstance(grad, cls) else None for grad in grads]
            for engine in filter(None, dict.fromkeys(engines)):
                engine.finish_gradients("the norm of a gradient")
            local = func(*args, **kwargs)
            order = args[1] if len(args) > 1 else kwargs.get("ord", 2)
            norms = [
                engine.peers.norm(norm, order) if engine else norm
                for engine, norm in zip(engines, [local] if single else local, strict=True)
            ]
            return norms[0] if single else norms

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def _is_scaling(args: Sequence[Any]) -> bool:
    return len(args) == 2 and isinstance(args[0], ShardGrad) and not getattr(args[1], "ndim", 0)
