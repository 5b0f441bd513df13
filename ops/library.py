"""What every op's front shares: registration with torch, and the choice to go round it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from opbuild import _torch
from opbuild.errors import UnsupportedError

__all__ = ["Op", "define", "needs_dispatcher"]

Kernels = TypeVar("Kernels")

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_loaded: dict[tuple[str, str], Op[Any]] = {}
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_dispatch_modes = _torch.dispatch_modes
_transforms_active = _torch.transforms_active
_is_tracing = _torch.is_tracing


class Op(Generic[Kernels]):
    """A front joined to one back end's kernels.

    A traced graph can hold a string but not an object, so it names the back end, and
    `Front.of(backend)` finds the kernels again when the graph runs.
    """

    def __init__(self, backend: str, kernels: Kernels) -> None:
        self.backend = backend
        self.kernels = kernels
        for cls in type(self).__mro__:
            _loaded[cls.__qualname__, backend] = self

    @classmethod
    def of(cls, backend: str) -> Any:
        """The front of this class that was last loaded for a back end."""
        try:
            return _loaded[cls.__qualname__, backend]
        except KeyError:
            raise UnsupportedError(
                f"This graph calls {cls.__qualname__} on the back end {backend!r}, which this "
                "process has not loaded. Call opbuild.load_op for that op before running it."
            ) from None

    def __deepcopy__(self, memo: dict[int, object]) -> Op[Kernels]:
        # Loaded code belongs to the process, so a copied model shares it.
        return self


def needs_dispatcher(*tensors: torch.Tensor | None) -> bool:
    """Whether a tracer, autograd or a tensor subclass has to see this call.

    When none does, a front calls its kernels directly, which saves several microseconds.
    """
    if _is_compiling() or _dispatch_modes() or _transforms_active() or _is_tracing():
        return True
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN
            or (tensor.requires_grad and _is_grad_enabled())
            or tensor.is_neg()  # A lazy sign, which a raw pointer would miss.
        ):
            return True
    return False


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Register `torch.ops.opbuild.NAME` for inference, and return it.

    `schema` is like "scale(Tensor x, Tensor(a!) out, str backend) -> ()". `run` and `fake` take
    its arguments; `run` finds its kernels with `Front.of(backend)`.
    """
    name, _, rest = schema.partition("(")
    arguments = _torch.parse_schema(schema).arguments
    written = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    op = torch.library.custom_op(f"opbuild::{name}", run, mutates_args=written, schema=f"({rest}")
    op.register_fake(fake)

    def backward(context: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # torch.compile traces backward even when it will never run, so the refusal is an op.
        first = next(grad for grad in grads if grad is not None)
        return tuple(
            _refuse_backward(first, name, *like) if like else None for like in context.likes
        )

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.likes = [
            (x.shape, x.dtype) if isinstance(x, torch.Tensor) and x.requires_grad else None
            for x in inputs
        ]

    if not written:
        op.register_autograd(backward, setup_context=remember)
    registered: Callable[..., Any] = getattr(torch.ops.opbuild, name).default
    return registered


@torch.library.custom_op("opbuild::refuse_backward", mutates_args=())
def _refuse_backward(
    grad: torch.Tensor, name: str, shape: list[int], dtype: torch.dtype
) -> torch.Tensor:
    raise UnsupportedError(
        f"opbuild's {name} is for inference only and has no backward. Train with the stock "
        "PyTorch layer, or run this call under torch.no_grad()."
    )


@_refuse_backward.register_fake
def _(grad: torch.Tensor, name: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return grad.new_empty(shape, dtype=dtype)
