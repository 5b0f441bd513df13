"""What a back end implements to give attention its own kernels.

The front checks a call, describes it as a `Problem` and asks the back end's `Kernels` for a
`Kernel`. It remembers the answer, so all that depends on sizes and strides belongs in `plan`, and
`Kernel.run` should do little more than launch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

__all__ = ["Kernel", "Kernels", "Problem", "Strides"]

Strides = tuple[int, int, int, int]


@dataclass(frozen=True, slots=True)
class Problem:
    """A checked call: everything about it but the data.

    Every size is at least 1, head sizes are at most 512, `kv_heads` divides `heads`, and query head
    `h` reads key head `h // (heads // kv_heads)`. Strides count elements and are never negative; a
    dimension that is broadcast or has size 1 has stride 0 in q, k, v and the mask, except that a
    head size of 1 has stride 1.
    """

    device: torch.device
    dtype: torch.dtype
    """Of q, k, v and out: float16, bfloat16 or float32."""
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    value_dim: int
    q_strides: Strides
    """Of `[batch, heads, q_len, head_dim]`."""
    k_strides: Strides
    """Of `[batch, kv_heads, kv_len, head_dim]`."""
    v_strides: Strides
    """Of `[batch, kv_heads, kv_len, value_dim]`."""
    out_strides: Strides
    """Of `[batch, heads, q_len, value_dim]`; in memory, heads lie inside positions."""
    mask_dtype: torch.dtype | None
    """None without a mask; bool (True attends); or `dtype` or float32 (added to scaled scores)."""
    mask_strides: Strides
    """Of `[batch, heads, q_len, kv_len]`; zeros without a mask."""
    causal: bool
    """Query `i` attends only to keys `j <= i`, whatever the mask allows."""
    scale: float
    """Any finite number, zero and negative ones included."""
    aligned: bool
    """Whether q, k and v all start at a multiple of 16 bytes. The output always does."""
    mask_aligned: bool = False
    """Whether there is a mask and it does too."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """A kernel that is ready for one problem."""

    name: str
    """For people: what `Attention.kernel_name` answers, such as "triton/d64"."""
    run: Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor], object]
    """`run(q, k, v, mask, out)` fills `out`; a query with no key to attend to gets zeros.

    The tensors have the full four-dimensional shapes that `Problem` gives.
    """


class Kernels(Protocol):
    """A back end's attention kernels. It may also have `Attention.build_jobs`'s method."""

    def plan(self, problem: Problem) -> Kernel | None:
        """Choose, and build if need be, the kernel for a problem.

        None leaves the problem to the PyTorch reference, with one warning.
        """
