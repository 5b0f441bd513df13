"""The CUDA back end: Hopper's kernels where they apply and can be had, and Triton's elsewhere."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from opbuild.errors import BuildError
from opbuild.ops.attention import packed
from opbuild.ops.attention.protocol import Backward, BackwardTensors, Kernel, Problem, Strides
from opbuild.ops.gpu import Gpu, gpu_of

T = TypeVar("T")

_log = logging.getLogger("opbuild.attention")

_TENSORS = ("q", "k", "v", "mask")


class CudaKernels:
    """`hopper` and `triton` plan forwards; `hopper_backward` and `triton` plan backwards."""

    def __init__(
        self,
        hopper: Any,
        triton: Any,
        gpu: Callable[[torch.device], Gpu] = gpu_of,
        hopper_backward: Any = None,
        packed_module: Callable[[], Any] | None = None,
    ) -> None:
        self._hopper, self._hopper_backward, self._triton = hopper, hopper_backward, triton
        self._gpu, self._packed_module = gpu, packed_module
        self._unbuildable: set[Hashable] = set()

    def plan(self, problem: Problem) -> Kernel | None:
        problem, copy = _with_dense_rows(problem)
        method = "plan_forward" if problem.options else "plan"
        kernel = self._first(self._hopper, method, problem, problem)
        if kernel is None or copy is None:
            return kernel
        inner = kernel.run
        return Kernel(f"{kernel.name}_copied", lambda *t: inner(*copy(*t[:4]), *t[4:]))

    plan_forward = plan

    def plan_backward(self, backward: Backward) -> Kernel | None:
        problem, copy = _with_dense_rows(backward.problem)
        backward = replace(backward, problem=problem)
        kernel = self._first(self._hopper_backward, "plan_backward", problem, backward)
        if kernel is None or copy is None:
            return kernel
        inner = kernel.run
        return Kernel(
            f"{kernel.name}_copied", lambda t: inner(BackwardTensors(*copy(*t[:4]), *t[4:]))
        )

    def plan_guard(self, problem: Problem) -> packed.Guard | None:
        if self._packed_module is None:
            return None
        kernel = self._packed_module().guard_packed
        return packed.on_the_gpu(problem, kernel, self._gpu(problem.device).multiprocessors)

    def trails_sdpa(self, q: Tensor, k: Tensor, mask: Tensor | None) -> bool:
        """Whether torch's attention is faster: Triton's is behind at long, wide 16-bit heads."""
        wide = mask is None and q.dtype != torch.float32 and 96 < q.size(-1) <= 256
        long = k.dim() == 4 and k.size(2) >= 512
        return wide and long and not self._gpu(q.device).is_hopper

    def build_jobs(
        self, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> list[Callable[[], object]]:
        jobs = self._hopper_jobs(head_dim, dtype, device)
        return jobs or self._triton.build_jobs(head_dim, dtype, device)

    def key_mask_jobs(
        self, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> list[Callable[[], object]]:
        return self._hopper_jobs(head_dim, dtype, device, key_mask=True)

    def _hopper_jobs(
        self, head_dim: int, dtype: torch.dtype, device: torch.device, **masked: bool
    ) -> list[Callable[[], object]]:
        if not self._gpu(device).is_hopper:
            return []
        family: Hashable = ("plan", head_dim, dtype, frozenset(), torch.bool if masked else None)
        jobs = self._hopper.build_jobs(head_dim, dtype, **masked)
        return [partial(self._if_buildable, family, job) for job in jobs]

    def _first(self, hopper: Any, method: str, p: Problem, request: object) -> Kernel | None:
        kernel: Kernel | None = None
        if hopper is not None and self._gpu(p.device).is_hopper:
            family = (method, p.head_dim, p.dtype, p.options, p.mask_dtype)
            kernel = self._if_buildable(family, partial(getattr(hopper, method), request))
        return kernel or getattr(self._triton, method)(request)

    def _if_buildable(self, family: Hashable, build: Callable[[], T]) -> T | None:
        """A bundle holds only some families, and where nothing may compile, Triton has the rest."""
        if family in self._unbuildable:
            return None
        try:
            return build()
        except BuildError as error:
            if not self._unbuildable:
                _log.warning("Attention uses Triton, not its faster kernels for Hopper. %s", error)
            self._unbuildable.add(family)
            return None


def _with_dense_rows(p: Problem) -> tuple[Problem, Callable[..., list[Any]] | None]:
    """The problem once tensors with a last stride over 1 are copied, and the function that does it.

    No kernel reads such rows at a tenth of its usual speed, and a copy takes one pass.
    """
    q_len, kv_len = p.packed or (p.q_len, p.kv_len)
    batch = 1 if p.packed else p.batch
    shapes = (
        (batch, p.heads, q_len, p.head_dim),
        (batch, p.kv_heads, kv_len, p.head_dim),
        (batch, p.kv_heads, kv_len, p.value_dim),
        (batch, p.heads, q_len, kv_len),
    )
    layouts, changes = {}, {}
    for index, (name, shape) in enumerate(zip(_TENSORS, shapes, strict=True)):
        strides = getattr(p, f"{name}_strides")
        if strides[3] > 1 or (strides[3] == 0 and name != "mask"):
            layouts[index] = _without_repeats(shape, strides)
            changes[f"{name}_strides"] = _dense_strides(layouts[index])
    if not layouts:
        return p, None

    def copy(*tensors: Tensor) -> list[Tensor]:
        copies = list(tensors)
        for index, own in layouts.items():
            x = tensors[index]
            copies[index] = x.as_strided(own, x.stride()).contiguous().expand(x.shape)
        return copies

    aligned, mask_aligned = p.aligned or {0, 1, 2} <= set(layouts), p.mask_aligned or 3 in layouts
    return replace(p, aligned=aligned, mask_aligned=mask_aligned, **changes), copy


def _without_repeats(shape: tuple[int, ...], strides: Strides) -> tuple[int, ...]:
    return (*(n if step else 1 for n, step in zip(shape[:3], strides, strict=False)), shape[3])


def _dense_strides(shape: tuple[int, ...]) -> Any:
    b, h, s, d = shape
    return h * s * d * (b > 1), s * d * (h > 1), d * (s > 1), 1
