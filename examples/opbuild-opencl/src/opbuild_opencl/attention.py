"""Launches attention.cl for opbuild's attention front, which has already checked the call."""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np
import pyopencl as cl
import torch
from torch import Tensor

from opbuild.ops.attention import Kernel, Problem
from opbuild_opencl import runtime

# As attention.cl numbers them.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_MASKS = {None: 0, torch.bool: 1, torch.float32: 2, torch.float16: 3, torch.bfloat16: 3}
_LANES = 8


class AttentionKernels:
    """`programs(DTYPE=n)` gives the built program for a type."""

    def __init__(self, programs: Callable[..., cl.Program]) -> None:
        self._programs = programs

    def plan(self, problem: Problem) -> Kernel:
        """Settle all that the sizes and strides decide."""
        p = problem
        kernel = cl.Kernel(self._programs(DTYPE=DTYPES[p.dtype]), "attention")
        lock = threading.Lock()  # Setting a kernel's arguments is not thread-safe.
        grid = (-(-p.q_len // _LANES), p.heads, p.batch)
        all_strides = (p.q_strides, p.k_strides, p.v_strides, p.mask_strides, p.out_strides)
        strides = [np.array(four, np.int64) for four in all_strides]
        small = (p.head_dim, p.value_dim, p.heads // p.kv_heads, _MASKS[p.mask_dtype], p.causal)
        scalars = (
            np.int64(p.q_len),
            np.int64(p.kv_len),
            *map(np.int32, small),
            np.float32(p.scale),
        )

        def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor) -> None:
            queue = runtime.queue()
            result = cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, out.nbytes)
            inputs = [None if t is None else runtime.upload(t) for t in (q, k, v, mask)]
            tensors = [arg for pair in zip([*inputs, result], strides, strict=True) for arg in pair]
            with lock:
                kernel(queue, grid, (1, 1, 1), *tensors, *scalars)
            cl.enqueue_copy(queue, runtime.memory_of(out), result)

        return Kernel("opencl", run)
