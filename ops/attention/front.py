"""The front of attention: it checks a call once per signature, then goes straight to a kernel."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.errors import InputError
from opbuild.ops.attention.checks import (
    MAX_HEAD_DIM,
    check_types,
    describe,
    output_shape,
    output_strides,
)
from opbuild.ops.attention.protocol import Kernel, Kernels, Problem, Strides
from opbuild.ops.attention.reference import ReferenceKernels
from opbuild.ops.checks import FLOATS
from opbuild.ops.library import Op, define, needs_dispatcher

_log = logging.getLogger("opbuild.attention")

# Decoding makes a new signature at every step, so the plans are dropped when there are this many.
_MAX_PLANS = 1024

_any_autocast = _torch.any_autocast
_empty_strided = torch.empty_strided


class _Plan(NamedTuple):
    kernel: Kernel
    shape: tuple[int, int, int, int]
    strides: Strides
    dtype: torch.dtype
    device: torch.device


class Attention(Op[Kernels]):
    """What an `AttentionBuilder` loads.

    `device_type`, if given, is the only kind of device whose tensors the kernels can read.
    """

    def __init__(self, backend: str, kernels: Kernels, device_type: str | None = None) -> None:
        super().__init__(backend, kernels)
        self._device_type = device_type
        self._plans: dict[Hashable, _Plan] = {}
        self._warned = False

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        """`softmax(q @ k.mT * scale + mask) @ v`, without the scores in memory.

        q is `[B, H, Sq, D]`, k is `[B, Hkv, Skv, D]` and v is `[B, Hkv, Skv, Dv]`, where Hkv
        divides H; any strides will do. `mask` broadcasts to `[B, H, Sq, Skv]`: boolean (True
        attends) or additive. `causal` also hides the keys after a query's own position. `scale`
        defaults to `1 / sqrt(D)`. A query that can see no key gives zeros.

        The result is `[B, H, Sq, Dv]`, laid out so that `.transpose(1, 2)` is contiguous.
        """
        if _any_autocast():
            check_types(q, k, v, mask, causal, scale)
            q, k, v, mask = _cast(q, k, v, mask)
        if needs_dispatcher(q, k, v, mask):
            check_types(q, k, v, mask, causal, scale)
            out: Tensor = _registered(q, k, v, mask, bool(causal), scale, self.backend)
            return out
        return self._run(q, k, v, mask, causal, scale)

    def kernel_name(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
    ) -> str:
        """Which kernel `attention` uses for these arguments. It is built, but not run."""
        check_types(q, k, v, mask, causal, scale)
        return self._plan(*_cast(q, k, v, mask), causal, scale).kernel.name

    def build_jobs(
        self, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> list[Callable[[], object]]:
        """The builds that unmasked calls with this head size will wait for, to run from threads.

        Running them is optional: a call builds what it lacks.
        """
        jobs = getattr(self.kernels, "build_jobs", None)
        usable = dtype in FLOATS and 0 < head_dim <= MAX_HEAD_DIM
        if jobs is None or not usable or self._device_type not in (None, device.type):
            return []
        return list(jobs(head_dim, dtype, device))

    def _run(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: Any
    ) -> Tensor:
        try:
            signature = (
                q.shape, q.stride(), q.dtype, q.device, q.untyped_storage().nbytes(),
                k.shape, k.stride(), k.dtype, k.device, k.untyped_storage().nbytes(),
                v.shape, v.stride(), v.dtype, v.device, v.untyped_storage().nbytes(),
                causal, scale, (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15,
                None if mask is None
                else (mask.shape, mask.stride(), mask.dtype, mask.device, mask.data_ptr() & 15,
                      mask.untyped_storage().nbytes()),
            )  # fmt: skip
            plan = self._plans.get(signature)
        except (AttributeError, TypeError, RuntimeError):
            check_types(q, k, v, mask, causal, scale)
            raise
        if plan is None:
            plan = self._plan(q, k, v, mask, causal, scale)
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[signature] = plan
        kernel, shape, strides, dtype, device = plan
        out = _empty_strided(shape, strides, dtype=dtype, device=device)
        kernel.run(q, k, v, mask, out)
        return out

    def _plan(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: Any
    ) -> _Plan:
        problem = describe(q, k, v, mask, causal, scale)
        shape = (problem.batch, problem.heads, problem.q_len, problem.value_dim)
        kernel = _expanding(self._choose(problem), problem, q, k, v, mask)
        return _Plan(kernel, shape, problem.out_strides, problem.dtype, problem.device)

    def _choose(self, problem: Problem) -> Kernel:
        device = problem.device
        if device.type == "meta":
            return _ZEROS
        if self._device_type not in (None, device.type):
            raise InputError(
                f"attention was loaded for {self._device_type} tensors, and these are on {device}. "
                f"Move them with .to({self._device_type!r}), or choose the accelerator for their "
                "device with OPBUILD_ACCELERATOR."
            )
        if 0 in (problem.batch, problem.heads, problem.q_len, problem.kv_len, problem.value_dim):
            return _ZEROS
        if problem.head_dim == 0:
            return ReferenceKernels().plan(problem)
        kernel = self.kernels.plan(problem)
        if kernel is not None:
            return kernel
        if not self._warned:
            self._warned = True
            _log.warning(
                "The %s back end has no attention kernel for %s with head size %d on %s. Such "
                "calls use the PyTorch reference, which is right but slow. `opbuild doctor` shows "
                "what this machine can build.",
                self.backend, problem.dtype, problem.head_dim, device,
            )  # fmt: skip
        return ReferenceKernels().plan(problem)


_ZEROS = Kernel("empty", lambda q, k, v, mask, out: out.zero_())


def _expanding(
    kernel: Kernel, problem: Problem, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Kernel:
    """Wrap a kernel so that it sees broadcast arguments at their full shapes."""
    scores = (problem.batch, problem.heads, problem.q_len, problem.kv_len)
    same_batch = q.size(0) == k.size(0) == v.size(0)
    if same_batch and (mask is None or mask.shape == scores):
        return kernel
    inner = kernel.run

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor) -> None:
        if not same_batch:
            q, k, v = (t.expand(problem.batch, -1, -1, -1) for t in (q, k, v))
        inner(q, k, v, None if mask is None else mask.expand(*scores), out)

    return Kernel(kernel.name, run)


def _cast(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """What autocast does to the arguments of torch's attention."""
    kind = q.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return q, k, v, mask
    dtype = torch.get_autocast_dtype(kind)

    def cast(t: Tensor) -> Tensor:
        return t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t

    return cast(q), cast(k), cast(v), None if mask is None else cast(mask)


def _fake(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: object) -> Tensor:
    shape = output_shape(q, k, v, mask)
    return q.new_empty_strided(shape, output_strides(shape))


_registered = define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, str backend)"
    " -> Tensor",
    lambda *arguments: Attention.of(arguments[-1])._run(*arguments[:-1]),
    _fake,
)
