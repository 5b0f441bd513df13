"""How autograd and tracers see attention: a function for eager calls, and ops for all others.

An op's arguments are the tensors, then `Options` spread out, then its own, then the back end. Where
an op has no lse or no gradient to give, it gives an empty tensor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.errors import UnsupportedError
from opbuild.ops.attention.checks import (
    Options,
    check_extras,
    output_shape,
    output_strides,
)
from opbuild.ops.attention.plans import Inputs, Planner, Wanted
from opbuild.ops.attention.protocol import Extras
from opbuild.ops.library import needs_dispatcher

_TENSORS = 8
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? seed, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, bool causal, float? scale, bool lower_right, "
    "SymInt left, SymInt right, float? softcap, float dropout, SymInt max_seqlen_q, "
    "SymInt max_seqlen_k"
)
_COUNT = _TENSORS + len(Options._fields)


def _spread(inputs: Inputs) -> tuple[Any, ...]:
    return (*inputs[:4], *inputs.extras[1:], *inputs.options)


def _gathered(arguments: tuple[Any, ...], lse: Tensor | None = None) -> Inputs:
    q, k, v, mask = arguments[:4]
    extras = Extras(lse, *arguments[4:_TENSORS])
    return Inputs(q, k, v, mask, extras, Options(*arguments[_TENSORS:_COUNT]))


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work, which a registered gradient does not serve."""
    return not torch.compiler.is_compiling() and (
        _torch.transforms_active() or _torch.in_forward_ad()
    )


def traced(inputs: Inputs, lse: bool, backend: str) -> tuple[Tensor, Tensor | None]:
    """The result and lse, by way of the dispatcher."""
    call = _Transformed.apply if is_transformed() else _forward_op
    results: tuple[Tensor, Tensor] = call(*_spread(inputs), lse, backend)
    return results


class _Eager(torch.autograd.Function):
    """Goes round the dispatcher, which would cost more than a small call's kernels do."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, sinks: Any, call: tuple[Any, ...]
    ) -> Any:
        planner, inputs, needs_lse, returns_lse = call
        out, lse = planner._forward(inputs, needs_lse)
        ctx.save_for_backward(q, k, v, mask, out, lse, *inputs.extras[1:])
        ctx.call = planner, inputs.options
        return (out, lse) if returns_lse else out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor | None = None) -> Any:
        q, k, v, mask, out, *extras = ctx.saved_tensors
        planner, options = ctx.call
        inputs = Inputs(q, k, v, mask, Extras(*extras), options)
        needed = ctx.needs_input_grad
        if torch.is_grad_enabled() or needs_dispatcher(d_out, d_lse):
            lse = inputs.extras.lse
            call = (out, lse, d_out, d_lse, needed[3], needed[4], planner.backend)
            return (*_traced_gradients(_spread(inputs), *call), None)
        wanted = Wanted(needed[3], needed[4], True)
        return (*planner._backward(inputs, out, d_out, d_lse, wanted), None)


# Function.apply only adds what torch.func needs, and that takes the other way.
eager: Any = super(torch.autograd.Function, _Eager).apply


def _op(name: str, schema: str, run: Any, fake: Any, backward: Any, remember: Any = None) -> Any:
    op = torch.library.custom_op(f"opbuild::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=remember)
    return getattr(torch.ops.opbuild, name).default


def _in_our_layout(x: Tensor, shape: Any) -> Tensor:
    return x.new_empty_strided(shape, output_strides(shape))


# The backward.


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    out, lse, d_out, d_lse, mask, sinks, backend = arguments[_COUNT:]
    inputs = _gathered(arguments, None if lse is None else lse.contiguous())
    wanted = Wanted(mask, sinks, like_inputs=False)
    gradients = Planner.of(backend)._backward(inputs, out, d_out, d_lse, wanted)
    return tuple(out.new_empty(0) if d is None else d for d in gradients)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    q = arguments[0]
    optional = zip(arguments[3:5], arguments[-3:-1], strict=True)
    return (
        *(_in_our_layout(x, x.shape) for x in arguments[:3]),
        *(x.new_empty(x.shape) if wanted else q.new_empty(0) for x, wanted in optional),
    )


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise UnsupportedError(
        "opbuild's attention has no second derivative. For that, use torch's "
        "scaled_dot_product_attention under sdpa_kernel(SDPBackend.MATH)."
    )


_backward_op = _op(
    "attention_backward",
    f"({_INPUTS}, Tensor out, Tensor? lse, Tensor d_out, Tensor? d_lse, bool mask_grad, "
    "bool sinks_grad, str backend) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
    _refuse_second_derivative,
)


class _TransformedBackward(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda *arguments: _backward_op(*arguments))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(_refuse_second_derivative)


def _traced_gradients(inputs: tuple[Any, ...], *call: Any) -> tuple[Tensor | None, ...]:
    run = _TransformedBackward.apply if is_transformed() else _backward_op
    dq, dk, dv, d_mask, d_sinks = run(*inputs, *call)
    return dq, dk, dv, d_mask if call[-3] else None, d_sinks if call[-2] else None


# The forward with options.


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = Planner.of(arguments[-1])._forward(_gathered(arguments), arguments[-2])
    return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, k, v, mask, extras, _ = _gathered(arguments)
    shape = output_shape(q, k, v, mask)
    check_extras(q, k, extras)
    lse = q.new_empty(shape[:3] if arguments[-2] else (0,), dtype=torch.float32)
    return _in_our_layout(q, shape), lse


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS], *output)
    ctx.rest = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)  # A gradient for lse is one more variant of a kernel.


def _gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    *tensors, out, lse = ctx.saved_tensors
    *options, has_lse, backend = ctx.rest
    d_out = torch.zeros_like(out) if d_out is None else d_out
    if not has_lse:  # It was traced without gradients, or for a back end that has no backward.
        d_lse = None
        needed = needs_lse(Planner.of(backend), tensors[4])
        lse = _forward_op(*tensors, *options, True, backend)[1].detach() if needed else None
    call = (out, lse, d_out, d_lse, *ctx.needs_input_grad[3:5], backend)
    return (*_traced_gradients((*tensors, *options), *call), *(None,) * (_COUNT - 3))


def needs_lse(planner: Planner, sinks: Tensor | None) -> bool:
    """Whether a backward will read lse. The reference's does not, so any forward can precede it."""
    return sinks is not None or hasattr(planner.kernels, "plan_backward")


_forward_op = _op(
    "attention_forward",
    f"({_INPUTS}, bool lse, str backend) -> (Tensor, Tensor)",
    _run_forward,
    _fake_forward,
    _gradients,
    _remember,
)


class _Transformed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda *arguments: _forward_op(*arguments))
    setup_context = staticmethod(_remember)
    backward = staticmethod(_gradients)


# The forward without options or gradients. An exported graph that holds it can still be trained.


def _remember_plain(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4], None, None, None, None, output, None)
    ctx.rest = (*Options(*inputs[4:6]), False, inputs[6])


def _plain_gradients(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    return _gradients(ctx, d_out, None)[:7]


plain_op = _op(
    "attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, str backend)"
    " -> Tensor",
    lambda *arguments: Planner.of(arguments[-1])._run(*arguments[:-1]),
    lambda *arguments: _in_our_layout(arguments[0], output_shape(*arguments[:4])),
    _plain_gradients,
    _remember_plain,
)
