"""The front of attention: what users call, and the choice of the way to the kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.errors import InputError
from opbuild.ops.attention import autograd
from opbuild.ops.attention.checks import (
    MAX_HEAD_DIM,
    Options,
    check_tensors,
    read_options,
)
from opbuild.ops.attention.dropout import draw_seed
from opbuild.ops.attention.plans import Inputs, Planner, Wanted
from opbuild.ops.attention.protocol import NO_EXTRAS, UNBOUNDED, Extras
from opbuild.ops.checks import FLOATS, check_count, check_dense, shown
from opbuild.ops.library import needs_dispatcher

Causal = bool | Literal["lower_right"]
Window = tuple[int | None, int | None]

_any_autocast = _torch.any_autocast
_in_forward_ad = _torch.in_forward_ad
_is_grad_enabled = torch.is_grad_enabled


class Attention(Planner):
    """What an `AttentionBuilder` loads.

    `device_type`, if given, is the only kind of device whose tensors the kernels can read.
    """

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
        *,
        window: Window | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        dropout: float = 0.0,
        return_lse: bool = False,
    ) -> Any:
        """`softmax(q @ k.mT * scale + mask) @ v` and its gradients, without the scores in memory.

        q is `[B, H, Sq, D]`, k is `[B, Hkv, Skv, D]` and v is `[B, Hkv, Skv, Dv]`, where Hkv
        divides H; any strides will do. A query that can see no key gives zeros. The result is
        `[B, H, Sq, Dv]`, laid out so that `.transpose(1, 2)` is contiguous.

        Args:
            mask: Broadcasts to `[B, H, Sq, Skv]`: boolean (True attends) or additive.
            causal: Hides the keys after a query's own position. With True the first query stands
                at the first key, and with "lower_right" the last query at the last key.
            scale: By default `1 / sqrt(D)`.
            window: `(left, right)`: a query at `p` sees keys `p - left` to `p + right`, both
                included. None leaves a side open.
            softcap: A scaled score `s` becomes `softcap * tanh(s / softcap)`, before the mask.
            sinks: `[H]`: one more logit for each head's softmax, whose value is zero.
            dropout: The chance that a weight is dropped, drawn from torch's generator.
            return_lse: Also return the softmax's log-sum-exp, float32 `[B, H, Sq]`.
        """
        if (
            window is None
            and softcap is None
            and sinks is None
            and type(dropout) is float
            and not (dropout or return_lse or _any_autocast() or needs_dispatcher(q, k, v, mask))
            and not _in_forward_ad()
        ):
            return self._run(q, k, v, mask, causal, scale)
        options = read_options(causal, scale, window, softcap, dropout)
        return self._attend(_inputs(q, k, v, mask, sinks, options), bool(return_lse))

    def attention_varlen(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        causal: Causal = False,
        scale: float | None = None,
        *,
        window: Window | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        dropout: float = 0.0,
        return_lse: bool = False,
    ) -> Any:
        """`attention` for sequences laid end to end: q, k, v and the result are `[total, H, D]`.

        Sequence `i` has the rows `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]` of q, and likewise
        of k and v; these are int32 or int64 on q's device. `max_seqlen_q` and `max_seqlen_k` are
        at least the longest lengths. Rows after the last sequence give zeros. lse is `[H, total]`.
        """
        check_tensors(q, k, v, None)
        if not q.dim() == k.dim() == v.dim() == 3:
            raise InputError(
                f"attention_varlen: q, k and v must be [total, heads, head size]; they are "
                f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}. For a batch, use attention."
            )
        check_count("max_seqlen_q", max_seqlen_q, 0, "attention_varlen")
        check_count("max_seqlen_k", max_seqlen_k, 0, "attention_varlen")
        options = read_options(causal, scale, window, softcap, dropout, max_seqlen_q, max_seqlen_k)
        bounds = _bounds("cu_seqlens_q", cu_seqlens_q), _bounds("cu_seqlens_k", cu_seqlens_k)
        q, k, v = (x.unsqueeze(0).transpose(1, 2) for x in (q, k, v))
        result = self._attend(_inputs(q, k, v, None, sinks, options, *bounds), bool(return_lse))
        if return_lse:
            return result[0].transpose(1, 2).squeeze(0), result[1].squeeze(0)
        return result.transpose(1, 2).squeeze(0)

    def kernel_name(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
        *,
        window: Window | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        dropout: float = 0.0,
        return_lse: bool = False,
        backward: bool = False,
    ) -> str:
        """Which kernel `attention` uses for these arguments, or else for their `backward`.

        It is built, but not run.
        """
        check_tensors(q, k, v, mask)
        options = read_options(causal, scale, window, softcap, dropout)
        inputs = Inputs(*_cast(q, k, v, mask), Extras(sinks=_logits(sinks)), options)
        plan = self._plan(
            inputs, return_lse or (_trains(inputs) and autograd.needs_lse(self, sinks))
        )
        if not backward:
            return plan.kernel.name
        out = inputs.q.new_empty_strided(plan.shape, plan.strides)
        wanted = Wanted(_needs_grad(mask), _needs_grad(sinks), like_inputs=True)
        return self._plan_backward(inputs, out, out, return_lse, wanted).kernel.name

    def build_jobs(
        self, head_dim: int, dtype: torch.dtype, device: torch.device, *, key_mask: bool = False
    ) -> list[Callable[[], object]]:
        """The builds that unmasked calls with this head size will wait for, to run from threads.

        With `key_mask`, they are those of calls with a boolean mask over the keys instead.
        Running them is optional: a call builds what it lacks.
        """
        jobs = getattr(self.kernels, "key_mask_jobs" if key_mask else "build_jobs", None)
        usable = dtype in FLOATS and 0 < head_dim <= MAX_HEAD_DIM
        if jobs is None or not usable or self._device_type not in (None, device.type):
            return []
        return list(jobs(head_dim, dtype, device))

    def _attend(self, inputs: Inputs, return_lse: bool) -> Any:
        q, k, v, mask, extras, options = inputs
        traced = needs_dispatcher(q, k, v, mask, *extras, autograd=False) or _in_forward_ad()
        if traced:
            check_tensors(q, k, v, mask)
        trains = _trains(inputs)
        lse = return_lse or (trains and autograd.needs_lse(self, extras.sinks))
        if trains and not traced:
            return autograd.eager(q, k, v, mask, extras.sinks, (self, inputs, lse, return_lse))
        if not traced:
            results = self._forward(inputs, lse)
        elif trains or lse or not _is_plain(inputs) or autograd.is_transformed():
            results = autograd.traced(inputs, lse, self.backend)
        else:
            return autograd.plain_op(q, k, v, mask, options.causal, options.scale, self.backend)
        return results if return_lse else results[0]


def _inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    options: Options,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Inputs:
    if _any_autocast():
        check_tensors(q, k, v, mask)
        q, k, v, mask = _cast(q, k, v, mask)
    if sinks is None and cu_seqlens_q is None and options.dropout == 0:
        return Inputs(q, k, v, mask, NO_EXTRAS, options)
    check_dense("q", q, "attention")
    seed = draw_seed(q.device) if options.dropout > 0 else None
    return Inputs(
        q, k, v, mask, Extras(None, _logits(sinks), seed, cu_seqlens_q, cu_seqlens_k), options
    )


def _logits(sinks: Tensor | None) -> Tensor | None:
    if sinks is None:
        return None
    check_dense("sinks", sinks, "attention")
    if not sinks.is_floating_point():
        raise InputError(f"attention: sinks must be floating-point logits; it is {shown(sinks)}.")
    return sinks.float().contiguous()


def _bounds(name: str, cu_seqlens: Tensor) -> Tensor:
    check_dense(name, cu_seqlens, "attention_varlen")
    if cu_seqlens.dtype == torch.int64:  # What wraps round in 32 bits must still be refused.
        cu_seqlens = cu_seqlens.clamp(-1, UNBOUNDED).int()
    if cu_seqlens.dtype != torch.int32:
        raise InputError(
            f"attention_varlen: {name} must be int32 or int64; it is {shown(cu_seqlens)}."
        )
    return cu_seqlens.contiguous()


def _needs_grad(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad


def _trains(inputs: Inputs) -> bool:
    q, k, v, mask, extras, _ = inputs
    return _is_grad_enabled() and any(map(_needs_grad, (q, k, v, mask, extras.sinks)))


def _is_plain(inputs: Inputs) -> bool:
    o = inputs.options
    windowed = o.left != UNBOUNDED or o.right != UNBOUNDED
    return all(x is None for x in (*inputs.extras, o.softcap)) and not (windowed or o.lower_right)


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
