"""Ops whose kernels are Python functions, so that a test sees each call and compiles nothing."""

import itertools
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

import opbuild

_numbers = itertools.count()


def offering(name="", **functions):
    """A builder of these functions. Like native code, they are hidden from autograd."""
    calls = []

    def hidden(function):
        def export(*arguments):
            assert all(x.data_ptr() for x in arguments if isinstance(x, Tensor))
            calls.append(arguments)
            with torch.no_grad():
                return function(*arguments)

        return export

    exports = SimpleNamespace(**{key: hidden(function) for key, function in functions.items()})
    members = {"NAME": name, "calls": calls, "bind": lambda self: exports}
    return type("Builder", (opbuild.OpBuilder,), members)


def make(body, kernel=None, exports=None, device="cpu", **options):
    """An op with a name of its own. By default its kernel computes the body."""
    builder = offering(**{body.__name__: kernel or body}, **exports or {})
    op = opbuild.op(f"test{next(_numbers)}::{body.__name__}", **{device: builder}, **options)(body)
    op.calls = builder.calls
    return op


def norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """Normalises rows."""
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def product(x: Tensor, y: Tensor) -> Tensor:
    return x.sin() * y


def stats(x: Tensor, bias: Tensor | None = None, dim: int = -1) -> tuple[Tensor, Tensor, Tensor]:
    y = x if bias is None else x + bias
    return y.exp().sum(dim), (y * 0).sqrt(), y.argmax(dim)


def weigh(xs: list[Tensor], weights: list[float], extras: list[Tensor | None]) -> list[Tensor]:
    rows = zip(xs, weights, extras, strict=True)
    return [x * x * weight + (0 if extra is None else extra) for x, weight, extra in rows]


def accumulate(total: Tensor, x: Tensor) -> None:
    total.add_(x)
    total.mul_(x)


def randn(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)
