"""What comes before a kernel for packed sequences: a check of their bounds, and the padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from torch import Tensor

from opbuild.errors import InputError
from opbuild.ops.attention.protocol import Extras, Problem

if TYPE_CHECKING:
    from opbuild.cuda.kernel import Kernel

Guard = Callable[[Extras, Tensor, Sequence[Tensor], Tensor | None, float], object]
"""`guard(extras, by_query, by_key, statistic, fill)` refuses bad bounds, and clears the rows after
the last sequence: to zero in the result or dq and in dk and dv, and to `fill` in lse or delta."""


def on_the_host(p: Problem) -> Guard:
    """A guard for any device. It reads the bounds, so it waits for that device."""
    assert p.packed is not None
    total_q, total_k = p.packed

    def guard(
        extras: Extras,
        by_query: Tensor,
        by_key: Sequence[Tensor],
        statistic: Tensor | None,
        fill: float,
    ) -> None:
        assert extras.cu_seqlens_q is not None
        assert extras.cu_seqlens_k is not None
        queries = _end("q", extras.cu_seqlens_q.tolist(), p.q_len, total_q)
        keys = _end("k", extras.cu_seqlens_k.tolist(), p.kv_len, total_k)
        by_query[:, :, queries:] = 0
        for tensor in by_key:
            tensor[:, :, keys:] = 0
        if statistic is not None:
            statistic[:, :, queries:] = fill

    return guard


def on_the_gpu(p: Problem, kernel: Kernel, multiprocessors: int) -> Guard:
    """A guard that launches packed.cu. Bad bounds fail a device-side assertion."""
    from opbuild.cuda.launch import LATE

    assert p.packed is not None
    size = p.dtype.itemsize
    launch = kernel.configure(multiprocessors, 256).bind(
        p.device,
        (LATE, p.q_len, p.packed[0]),
        (LATE, p.kv_len, p.packed[1]),
        (LATE, LATE),
        (LATE, p.kv_heads * p.head_dim * size),
        (LATE, p.kv_heads * p.value_dim * size),
        LATE,
        LATE,
        p.heads,
        p.batch,
    )

    def guard(
        extras: Extras,
        by_query: Tensor,
        by_key: Sequence[Tensor],
        statistic: Tensor | None,
        fill: float,
    ) -> None:
        bounds = map(_address, extras[3:])
        row_bytes = p.heads * by_query.size(3) * size
        dk, dv = map(_address, by_key or (None, None))
        launch(*bounds, by_query.data_ptr(), row_bytes, dk, dv, _address(statistic), fill)

    return guard


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _end(side: str, bounds: list[int], longest: int, total: int) -> int:
    lengths = [stop - start for start, stop in pairwise(bounds)]
    if bounds[0] != 0 or bounds[-1] > total or min(lengths, default=0) < 0:
        raise InputError(
            f"attention: cu_seqlens_{side} must start at 0, never fall, and end within {side}'s "
            f"{total} rows; it goes from {bounds[0]} to {bounds[-1]}, and its least step is "
            f"{min(lengths, default=0)}. For lengths 3 and 5, pass [0, 3, 8]."
        )
    if max(lengths, default=0) > longest:
        raise InputError(
            f"attention: max_seqlen_{side} is {longest}, and a sequence has {max(lengths)} rows. "
            "Pass at least the longest length."
        )
    return bounds[-1]
