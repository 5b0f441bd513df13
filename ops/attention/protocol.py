"""What a back end implements to give attention its own kernels.

The front checks a call, describes it as a `Problem` and asks the back end's `Kernels` for a
`Kernel`. It remembers the answer, so all that depends on sizes and strides belongs in `plan`, and
`Kernel.run` should do little more than launch.

`Kernels.plan` is asked only for problems without options. A back end that also has the methods of
`TrainingKernels` is asked for the rest; one that lacks them gets the reference's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

__all__ = [
    "NO_EXTRAS",
    "UNBOUNDED",
    "Backward",
    "BackwardTensors",
    "Extras",
    "Kernel",
    "Kernels",
    "Problem",
    "Strides",
    "TrainingKernels",
]

Strides = tuple[int, int, int, int]

UNBOUNDED = 1 << 30
"""A side of a window that hides nothing. A position can be added to it in 32 bits."""

_OPTIONS = ("lower_right", "window", "softcap", "sinks", "dropout", "lse", "packed")


@dataclass(frozen=True, slots=True)
class Problem:
    """A checked call: everything about it but the data.

    Every size is at least 1, head sizes are at most 512, `kv_heads` divides `heads`, and query head
    `h` reads key head `h // (heads // kv_heads)`. Strides count elements and are never negative; a
    dimension that is broadcast or has size 1 has stride 0 in q, k, v and the mask, except that a
    head size of 1 has stride 1.

    A score is `q . k * scale`, then capped, then the mask is added, then keys are hidden.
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
    """Query `i` sees only keys `j <= i` (but see `lower_right`), whatever the mask allows."""
    scale: float
    """Any finite number, zero and negative ones included."""
    aligned: bool
    """Whether q, k and v all start at a multiple of 16 bytes. The output always does."""
    mask_aligned: bool = False
    """Whether there is a mask and it does too."""

    lower_right: bool = False
    """Query `i` stands at `i + kv_len - q_len`, for `causal` and `window`. Only with `causal`."""
    window: tuple[int, int] | None = None
    """See `band`. Each side is from 0 to `UNBOUNDED`."""
    softcap: float | None = None
    """Positive: a scaled score `s` becomes `softcap * tanh(s / softcap)`."""
    sinks: bool = False
    """Whether `exp(Extras.sinks[head])` joins the softmax's denominator."""
    dropout: float = 0.0
    """The chance that a weight is dropped, after the softmax. dropout.py says which ones are."""
    lse: bool = False
    """Whether `Extras.lse` is to be filled."""
    packed: tuple[int, int] | None = None
    """The total numbers of queries and of keys, where sequences lie end to end. There is no mask.

    `batch` then counts the sequences, and `q_len` and `kv_len` bound their lengths, which may be 0.
    Tensors are `[1, heads, total, size]`. Positions count from the start of each sequence, and
    `lower_right` goes by its own lengths. Rows after the last sequence are the front's to clear.
    """

    @property
    def options(self) -> frozenset[str]:
        """The names of the fields from `lower_right` on that are in use."""
        return frozenset(name for name in _OPTIONS if getattr(self, name))

    @property
    def band(self) -> tuple[int, int]:
        """`causal` and `window` in one: a query at `p` sees keys `p - left` to `p + right`."""
        left, right = self.window or (UNBOUNDED, UNBOUNDED)
        return left, 0 if self.causal else right

    @property
    def shift(self) -> int:
        """The position of the first query, where sequences are not packed. It may be negative."""
        return self.kv_len - self.q_len if self.lower_right else 0

    @property
    def masks_keys(self) -> bool:
        """Whether there is a mask, and it is the same for every query."""
        return self.mask_dtype is not None and self.mask_strides[2] == 0

    @property
    def dropout_threshold(self) -> int:
        """A weight is kept if its 32 random bits, unsigned, are at least this."""
        return min(round(self.dropout * 2**32), 2**32 - 1)

    @property
    def dropout_scale(self) -> float:
        """What the weights that are kept are multiplied by."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Extras(NamedTuple):
    """The tensors of a problem's options: contiguous, on its device, and None where unused."""

    lse: Tensor | None = None
    """float32 `[batch, heads, q_len]`, or `[1, heads, total]`: the natural logarithm of the
    softmax's denominator, with the sink and before dropout. It is -inf where that is 0."""
    sinks: Tensor | None = None
    """float32 `[heads]`, neither scaled nor capped. One may be -inf."""
    seed: Tensor | None = None
    """int32 `[2]`, for dropout. Read it on the device: a captured graph changes it at each run."""
    cu_seqlens_q: Tensor | None = None
    """int32 `[batch + 1]`: from 0, never falling, within the total and `q_len`. Read it on the
    device."""
    cu_seqlens_k: Tensor | None = None


NO_EXTRAS = Extras()


@dataclass(frozen=True, slots=True)
class Backward:
    """A checked request for gradients.

    With `P = exp(score - lse)` (0 where lse is -inf), `dP = d_out @ v.T` (both `P` in dv and `dP`
    go through dropout) and `delta = sum(d_out * out, -1) - d_lse`, the scores' gradient is
    `P * (dP - delta)`. Sinks matter only through lse, so a kernel never reads them.

    d_out, dq, dk and dv start at multiples of 16 bytes and have a last stride of 1. Their other
    strides are positive, and multiples of 16 bytes if their head size is.
    """

    problem: Problem
    """The forward's, with `lse` set and `sinks` cleared."""
    d_out_strides: Strides
    dq_strides: Strides
    dk_strides: Strides
    dv_strides: Strides
    d_mask_strides: Strides | None = None
    """None unless an additive mask needs its gradient. 0 where that is summed over a dimension."""
    d_lse: bool = False
    """Whether `BackwardTensors.d_lse` is given."""
    delta: bool = False
    """Whether `BackwardTensors.delta` is to be filled. The sinks' gradient is made of it."""
    deterministic: bool = False
    """Whether equal inputs must give equal bits."""


class BackwardTensors(NamedTuple):
    """What a backward kernel is given, at the full shapes of its `Problem`."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    out: Tensor
    extras: Extras
    """As the forward left them."""
    d_out: Tensor
    d_lse: Tensor | None
    """Like lse."""
    dq: Tensor
    """Like dk and dv, it has the problem's dtype, arrives uninitialised and is to be filled."""
    dk: Tensor
    """Summed over the query heads that share a key head, as dv is."""
    dv: Tensor
    d_mask: Tensor | None
    """float32 zeros, expanded to `[batch, heads, q_len, kv_len]`, to be added to."""
    delta: Tensor | None
    """Like lse, and uninitialised."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """A kernel that is ready for one problem."""

    name: str
    """For people: what `Attention.kernel_name` answers, such as "triton/d64"."""
    run: Callable[..., object]
    """From `plan`, `run(q, k, v, mask, out)` fills `out`; a query that sees no key gets zeros.

    The tensors have the full four-dimensional shapes that `Problem` gives.
    """


class Kernels(Protocol):
    """A back end's attention kernels. It may also have `Attention.build_jobs`'s method."""

    def plan(self, problem: Problem) -> Kernel | None:
        """Choose, and build if need be, the kernel for a problem that has no `options`.

        None leaves the problem to the PyTorch reference, with one warning.
        """


class TrainingKernels(Kernels, Protocol):
    """Two more methods, of which a back end may have either or both."""

    def plan_forward(self, problem: Problem) -> Kernel | None:
        """As `plan`, for a problem with `options`: `run(q, k, v, mask, out, extras)`.

        Return None unless the kernel knows every name in `problem.options`.
        """

    def plan_backward(self, backward: Backward) -> Kernel | None:
        """As `plan_forward`, for gradients: `run(tensors)` takes `BackwardTensors`.

        The forward may have been another kernel's.
        """
