"""Checks a call once per signature and chooses its kernel; later calls go straight to that."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.errors import InputError
from opbuild.ops.attention import packed
from opbuild.ops.attention.checks import (
    Options,
    check_tensors,
    describe_with,
    output_shape,
    output_strides,
    read_options,
    strides_of,
)
from opbuild.ops.attention.protocol import (
    NO_EXTRAS,
    Backward,
    BackwardTensors,
    Extras,
    Kernel,
    Kernels,
    Problem,
    Strides,
)
from opbuild.ops.attention.reference import ReferenceKernels
from opbuild.ops.library import Op

T = TypeVar("T")
Shape = tuple[int, int, int, int]
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]
"""Of q, k, v, the mask and the sinks."""

_log = logging.getLogger("opbuild.attention")

# Decoding makes a new signature at every step, so the plans are dropped when there are this many.
_MAX_PLANS = 1024
_NOT_TENSORS = (AttributeError, TypeError, RuntimeError)
_REFERENCE = ReferenceKernels()

_is_deterministic = torch.are_deterministic_algorithms_enabled


class Inputs(NamedTuple):
    """A call, with its options read."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    extras: Extras
    options: Options


class Wanted(NamedTuple):
    """What a backward gives besides dq, dk and dv, and how it lays those out."""

    mask: bool
    sinks: bool
    like_inputs: bool
    """A contiguous input gets a contiguous gradient, which autograd would otherwise copy."""


class _Plan(NamedTuple):
    kernel: Kernel
    shape: Shape
    strides: Strides
    dtype: torch.dtype
    allocate: Callable[..., Tensor]
    has_options: bool


class _BackwardPlan(NamedTuple):
    kernel: Kernel
    layouts: tuple[tuple[Shape, Strides, torch.dtype], ...]
    """Of dq, dk and dv."""
    allocate: Callable[..., Tensor]
    copies_out: bool
    copies_d_out: bool
    broadcasts: bool


class Planner(Op[Kernels]):
    """Runs attention on plain tensors, below autograd and every tracer."""

    def __init__(self, backend: str, kernels: Kernels, device_type: str | None = None) -> None:
        super().__init__(backend, kernels)
        self._device_type = device_type
        self._plans: dict[Hashable, Any] = {}
        self._warned = False

    def _run(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: Any, scale: Any
    ) -> Tensor:
        """The short way, for a call without options."""
        try:
            signature = (_signature(q, k, v, mask), causal, scale)
            plan = self._plans.get(signature)
        except _NOT_TENSORS:
            check_tensors(q, k, v, mask)
            read_options(causal, scale)
            raise
        if plan is None:
            inputs = Inputs(q, k, v, mask, NO_EXTRAS, read_options(causal, scale))
            plan = self._remember(signature, self._plan(inputs, lse=False))
        kernel, shape, strides, dtype, allocate, has_options = plan
        out = allocate(shape, strides, dtype)
        if has_options:  # Which can only be "lower_right".
            kernel.run(q, k, v, mask, out, NO_EXTRAS)
        else:
            kernel.run(q, k, v, mask, out)
        return out

    def _forward(self, inputs: Inputs, lse: bool) -> tuple[Tensor, Tensor | None]:
        """The result, and lse if it is asked for."""
        q, k, v, mask, extras, options = inputs
        try:
            signature = (_signature(q, k, v, mask), _signature_of(extras), options, lse)
        except _NOT_TENSORS:
            check_tensors(q, k, v, mask)
            raise
        plan = self._plans.get(signature) or self._remember(signature, self._plan(inputs, lse))
        kernel, shape, strides, dtype, allocate, has_options = plan
        out = allocate(shape, strides, dtype)
        if lse:
            steps = shape[1] * shape[2], shape[2], 1
            extras = Extras(allocate(shape[:3], steps, torch.float32), *extras[1:])
        if has_options:
            kernel.run(q, k, v, mask, out, extras)
        else:
            kernel.run(q, k, v, mask, out)
        return out, extras.lse

    def _backward(
        self, inputs: Inputs, out: Tensor, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
    ) -> Gradients:
        """`inputs.extras` holds the forward's lse, if it gave one."""
        q, k, v, mask, extras, options = inputs
        # Hooks on saved tensors may have moved them since the forward, so all are looked at again.
        try:
            signature = (
                _signature(q, k, v, mask), _signature_of(extras), options, wanted,
                out.stride(), d_out.stride(), out.data_ptr() & 15, d_out.data_ptr() & 15,
                extras.lse is None, d_lse is None, _is_deterministic(),
            )  # fmt: skip
        except _NOT_TENSORS:
            check_tensors(q, k, v, mask)
            raise
        plan = self._plans.get(signature) or self._remember(
            signature, self._plan_backward(inputs, out, d_out, d_lse is not None, wanted)
        )
        kernel, (dq, dk, dv), allocate, copies_out, copies_d_out, broadcasts = plan
        dq, dk, dv = allocate(*dq), allocate(*dk), allocate(*dv)
        lse, sinks = extras.lse, extras.sinks
        d_mask = d_sinks = delta = None
        if wanted.mask and mask is not None:
            d_mask = mask.new_zeros(mask.shape, dtype=torch.float32)
        if wanted.sinks and lse is not None:
            delta = torch.empty_like(lse)
        if copies_out:
            out = _in_our_layout(out)
        if copies_d_out:
            d_out = _in_our_layout(d_out)
        if d_lse is not None:
            d_lse = d_lse.clone(memory_format=torch.contiguous_format)
        kernel.run(
            BackwardTensors(q, k, v, mask, out, extras, d_out, d_lse, dq, dk, dv, d_mask, delta)
        )
        if broadcasts:
            dq, dk, dv = (_summed(d, x) for d, x in ((dq, q), (dk, k), (dv, v)))
        if d_mask is not None and mask is not None:
            d_mask = d_mask.to(mask.dtype)
        if delta is not None and sinks is not None and lse is not None:
            # A sink is a key whose value is zero. Where lse is -inf, nothing has any weight.
            weights = (sinks[:, None] - lse).exp().masked_fill_(lse.isneginf(), 0.0)
            d_sinks = weights.mul_(delta).sum((0, 2)).neg_()
        return dq, dk, dv, d_mask, d_sinks

    def _remember(self, signature: Hashable, plan: T) -> T:
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        self._plans[signature] = plan
        return plan

    def _plan(self, inputs: Inputs, lse: bool) -> _Plan:
        problem = describe_with(*inputs, lse)
        shape = output_shape(*inputs[:4])
        strides = problem.out_strides
        if self._is_void(problem):
            kernel = Kernel("empty", lambda q, k, v, mask, out, extras=None: None)
        else:
            method = "plan_forward" if problem.options else "plan"
            kernel = self._choose(problem, method, problem)
        kernel = _fed(kernel, problem, inputs, self._guard(problem))
        allocate = _torch.allocator(problem.device)
        return _Plan(kernel, shape, strides, problem.dtype, allocate, bool(problem.options))

    def _plan_backward(
        self, inputs: Inputs, out: Tensor, d_out: Tensor, d_lse: bool, wanted: Wanted
    ) -> _BackwardPlan:
        q, k, v, mask, *_ = inputs
        problem = replace(describe_with(*inputs, True), sinks=False)
        layouts: list[tuple[Shape, Strides, torch.dtype]] = []
        for x in (q, k, v):
            shape = (out.size(0), x.size(1), x.size(2), x.size(3))
            like = wanted.like_inputs and not problem.packed and x.shape == shape
            strides = _dense(shape) if like and x.is_contiguous() else output_strides(shape)
            layouts.append((shape, strides, problem.dtype))
        d_out_strides = _usable_strides(d_out)
        d_mask_strides = None
        if wanted.mask and mask is not None:
            d_mask_strides = strides_of(torch.empty(mask.shape, device="meta"), unit=0)
        backward = Backward(
            problem,
            d_out_strides or problem.out_strides,
            layouts[0][1],
            layouts[1][1],
            layouts[2][1],
            d_mask_strides,
            d_lse,
            wanted.sinks,
            _is_deterministic(),
        )
        if self._is_void(problem):
            kernel = Kernel("empty", lambda t: (t.dk.zero_(), t.dv.zero_()))
        else:
            kernel = self._choose(problem, "plan_backward", backward)
        return _BackwardPlan(
            _fed_backward(kernel, problem, inputs, self._guard(problem)),
            tuple(layouts),
            _torch.allocator(problem.device),
            copies_out=_usable_strides(out) != problem.out_strides,
            copies_d_out=d_out_strides is None,
            broadcasts=not q.size(0) == k.size(0) == v.size(0),
        )

    def _is_void(self, problem: Problem) -> bool:
        """Whether there is no query to compute for."""
        device = problem.device
        if device.type != "meta" and self._device_type not in (None, device.type):
            raise InputError(
                f"attention was loaded for {self._device_type} tensors, and these are on {device}. "
                f"Move them with .to({self._device_type!r}), or choose the accelerator for their "
                "device with OPBUILD_ACCELERATOR."
            )
        return device.type == "meta" or 0 in (problem.batch, problem.heads, problem.q_len)

    def _choose(self, problem: Problem, method: str, request: Problem | Backward) -> Kernel:
        if 0 not in (problem.kv_len, problem.head_dim, problem.value_dim):
            plan = getattr(self.kernels, method, None)
            kernel: Kernel | None = None if plan is None else plan(request)
            if kernel is not None:
                return kernel
            self._warn(problem, "backward " * isinstance(request, Backward))
        reference: Kernel = getattr(_REFERENCE, method)(request)
        return reference

    def _warn(self, problem: Problem, direction: str) -> None:
        if not self._warned:
            self._warned = True
            options = "".join(f", {name}" for name in sorted(problem.options - {"lse"}))
            _log.warning(
                "The %s back end has no %sattention kernel for %s with head size %d%s on %s. Such "
                "calls use the PyTorch reference, which is right but slow. `opbuild doctor` shows "
                "what this machine can build.",
                self.backend, direction, problem.dtype, problem.head_dim, options, problem.device,
            )  # fmt: skip

    def _guard(self, problem: Problem) -> packed.Guard | None:
        if problem.packed is None or problem.device.type == "meta":
            return None
        plan: Callable[[Problem], packed.Guard | None] | None
        plan = getattr(self.kernels, "plan_guard", None)
        return (plan and plan(problem)) or packed.on_the_host(problem)


def _signature(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Hashable:
    return (
        q.shape, q.stride(), q.dtype, q.device, q.untyped_storage().nbytes(),
        k.shape, k.stride(), k.dtype, k.device, k.untyped_storage().nbytes(),
        v.shape, v.stride(), v.dtype, v.device, v.untyped_storage().nbytes(),
        (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15,
        None if mask is None
        else (mask.shape, mask.stride(), mask.dtype, mask.device, mask.data_ptr() & 15,
              mask.untyped_storage().nbytes()),
    )  # fmt: skip


def _signature_of(extras: Extras) -> Hashable:
    _, sinks, _, cu_q, cu_k = extras
    return (
        None if sinks is None else (sinks.shape, sinks.device),
        None
        if cu_q is None or cu_k is None
        else (cu_q.shape, cu_q.device, cu_k.shape, cu_k.device),
    )


def _dense(shape: Shape) -> Strides:
    _, heads, length, size = shape
    return heads * length * size, length * size, size, 1


def _usable_strides(x: Tensor) -> Strides | None:
    """A tensor's strides, if they are what the protocol promises of results and gradients."""
    ours = output_strides((x.size(0), x.size(1), x.size(2), x.size(3)))
    b, h, s, d = (x.stride(i) if x.size(i) > 1 else ours[i] for i in range(4))
    ragged = x.size(3) * x.itemsize % 16 == 0 and (b | h | s) * x.itemsize % 16 != 0
    return None if d != 1 or 0 in (b, h, s) or ragged or x.data_ptr() % 16 else (b, h, s, d)


def _in_our_layout(x: Tensor) -> Tensor:
    shape = (x.size(0), x.size(1), x.size(2), x.size(3))
    return x.new_empty_strided(shape, output_strides(shape)).copy_(x)


def _summed(gradient: Tensor, x: Tensor) -> Tensor:
    if gradient.size(0) == x.size(0):
        return gradient
    return _in_our_layout(gradient.sum(0, keepdim=True, dtype=gradient.dtype))


def _expander(problem: Problem, inputs: Inputs) -> Callable[..., tuple[Any, ...]] | None:
    """Gives broadcast arguments their full shapes. None if they have them."""
    q, k, v, mask, *_ = inputs
    scores = (problem.batch, problem.heads, problem.q_len, problem.kv_len)
    same_batch = q.size(0) == k.size(0) == v.size(0)
    if same_batch and (mask is None or mask.shape == scores):
        return None

    def expand(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
        if not same_batch:
            q, k, v = (t.expand(problem.batch, -1, -1, -1) for t in (q, k, v))
        return q, k, v, None if mask is None else mask.expand(*scores)

    return expand


def _fed(kernel: Kernel, problem: Problem, inputs: Inputs, guard: packed.Guard | None) -> Kernel:
    """Wrap a kernel so that it gets what the protocol promises."""
    inner, expand = kernel.run, _expander(problem, inputs)
    if expand is None and guard is None:
        return kernel

    def run(*arguments: Any) -> None:
        if guard is not None:
            out, extras = arguments[4:]
            guard(extras, out, (), extras.lse, -math.inf)
        if expand is None:
            inner(*arguments)
        else:
            inner(*expand(*arguments[:4]), *arguments[4:])

    return Kernel(kernel.name, run)


def _fed_backward(
    kernel: Kernel, problem: Problem, inputs: Inputs, guard: packed.Guard | None
) -> Kernel:
    inner, expand = kernel.run, _expander(problem, inputs)
    if expand is None and guard is None:
        return kernel

    def run(t: BackwardTensors) -> None:
        if guard is not None:
            guard(t.extras, t.dq, (t.dk, t.dv), t.delta, 0.0)
        if expand is not None:
            q, k, v, mask = expand(*t[:4])
            d_mask = None if t.d_mask is None else t.d_mask.expand_as(mask)
            t = t._replace(q=q, k=k, v=v, mask=mask, d_mask=d_mask)
        inner(t)

    return Kernel(kernel.name, run)
