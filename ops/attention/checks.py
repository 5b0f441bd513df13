"""What makes a call of attention valid, and how a valid one is described to a back end."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild.errors import InputError, UnsupportedError
from opbuild.ops.attention.protocol import NO_EXTRAS, UNBOUNDED, Extras, Problem, Strides
from opbuild.ops.attention.reference import default_scale
from opbuild.ops.checks import FLOATS, check_count, check_dense, shown

MAX_HEAD_DIM = 512

_NUMBERS: Any = (float, int, Real, torch.SymFloat)


class Options(NamedTuple):
    """The arguments that are not tensors, in types that an op's schema can hold."""

    causal: bool = False
    scale: float | None = None
    lower_right: bool = False
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    softcap: float | None = None
    dropout: float = 0.0
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0


def check_tensors(q: object, k: object, v: object, mask: object) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v), ("mask", mask)):
        if name != "mask" or tensor is not None:
            check_dense(name, tensor, "attention", "Make it dense, or pad it and pass a mask.")


def read_options(
    causal: Any = False,
    scale: Any = None,
    window: Any = None,
    softcap: Any = None,
    dropout: Any = 0.0,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
) -> Options:
    """Check a call's options as its caller spelled them."""
    lower_right = isinstance(causal, str) and causal == "lower_right"
    if not lower_right and not isinstance(causal, (int, torch.SymBool)):
        raise InputError(
            f'attention: causal must be True or False, or "lower_right"; it is {causal!r}.'
        )
    if scale is not None and not isinstance(scale, _NUMBERS):
        raise InputError(f"attention: scale must be a number or None, not {type(scale).__name__}.")
    if softcap is not None and not (isinstance(softcap, _NUMBERS) and 1e-30 < softcap < 1e30):
        raise InputError(
            f"attention: softcap must be a positive, finite number, or None for no cap; it is "
            f"{softcap!r}."
        )
    if not (isinstance(dropout, _NUMBERS) and 0 <= dropout <= 1):
        raise InputError(f"attention: dropout must be a number from 0 to 1; it is {dropout!r}.")
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else _sides(window)
    return Options(
        bool(causal), scale, lower_right, left, right, softcap, dropout, max_seqlen_q, max_seqlen_k
    )


def _sides(window: Any) -> tuple[int, int]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise InputError(
            f"attention: window must be (left, right), and it is {window!r}. For the last n keys, "
            "the query's own among them, pass (n - 1, 0)."
        )
    for side in window:
        if side is not None:
            check_count("a side of window (or None, for no limit)", side, 0, "attention")
    left, right = window
    return UNBOUNDED if left is None else left, UNBOUNDED if right is None else right


def output_shape(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[int, int, int, int]:
    """Check that the tensors fit together, and give the shape of the result."""
    if not q.dim() == k.dim() == v.dim() == 4:
        raise InputError(
            f"attention: q, k and v must be [batch, heads, length, head size]; {_shapes(q, k, v)}. "
            "For [B, S, H*D], pass x.unflatten(2, (H, D)).transpose(1, 2)."
        )
    _check_placement(q, k, v)
    _, heads, q_len, head_dim = q.shape
    _, kv_heads, kv_len, value_dim = v.shape
    batch = q.size(0) if q.size(0) != 1 else k.size(0) if k.size(0) != 1 else v.size(0)
    fault = None
    if any(t.size(0) != batch and t.size(0) != 1 for t in (q, k, v)):
        fault = "the batch sizes of q, k and v must be equal or 1"
    elif k.size(3) != head_dim:
        fault = "q and k must have the same head size"
    elif k.size(1) != kv_heads or k.size(2) != kv_len:
        fault = "k and v must have the same number of heads and the same length"
    elif heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        fault = "the number of heads of q must be a multiple of that of k and v"
    if fault:
        raise InputError(
            f"attention: {fault}; {_shapes(q, k, v)}. "
            "The order is [batch, heads, length, head size]."
        )
    if head_dim > MAX_HEAD_DIM or value_dim > MAX_HEAD_DIM:
        raise UnsupportedError(
            f"attention: head sizes go up to {MAX_HEAD_DIM}; {_shapes(q, k, v)}. "
            "Use torch's scaled_dot_product_attention for wider heads."
        )
    if mask is not None:
        _check_mask(mask, q, (batch, heads, q_len, kv_len))
    return batch, heads, q_len, value_dim


def output_strides(shape: tuple[int, int, int, int]) -> Strides:
    """Heads inside positions, so that merging the heads afterwards needs no copy."""
    _, heads, q_len, value_dim = shape
    return q_len * heads * value_dim, value_dim, heads * value_dim, 1


def check_extras(q: Tensor, k: Tensor, extras: Extras) -> None:
    """Check the tensors of a call's options against the others, which are known to be good."""
    _, sinks, _, cu_q, cu_k = extras
    if sinks is not None and (sinks.shape != (q.size(1),) or sinks.device != q.device):
        raise InputError(
            f"attention: sinks must hold one logit for each of q's {q.size(1)} heads, on "
            f"{q.device}; it is {shown(sinks)}."
        )
    if cu_q is not None and cu_k is not None:
        for name, cu in (("cu_seqlens_q", cu_q), ("cu_seqlens_k", cu_k)):
            if cu.dim() != 1 or cu.numel() == 0 or cu.shape != cu_q.shape or cu.device != q.device:
                raise InputError(
                    f"attention: cu_seqlens_q and cu_seqlens_k must both be [sequences + 1] on "
                    f"{q.device}, such as [0, 3, 8] for lengths 3 and 5; {name} is {shown(cu)}."
                )
        if max(q.size(2), k.size(2)) >= UNBOUNDED:
            raise UnsupportedError("attention: packed sequences must total under 2**30 tokens.")


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool | str = False,
    scale: float | None = None,
) -> Problem:
    """Check a call without options, and describe it."""
    return describe_with(q, k, v, mask, NO_EXTRAS, read_options(causal, scale), lse=False)


def describe_with(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    extras: Extras,
    options: Options,
    lse: bool,
) -> Problem:
    """Check a call and describe it. Unlike a back end's problems, this one may have empty sizes."""
    check_tensors(q, k, v, mask)
    shape = output_shape(q, k, v, mask)
    check_extras(q, k, extras)
    scale = default_scale(q.size(3)) if options.scale is None else float(options.scale)
    if not math.isfinite(scale):
        raise InputError(f"attention: scale must be finite, and it is {scale}.")
    batch, q_len, kv_len, packed = shape[0], shape[2], k.size(2), None
    if extras.cu_seqlens_q is not None:
        batch, packed = len(extras.cu_seqlens_q) - 1, (q_len, kv_len)
        q_len, kv_len = min(q_len, options.max_seqlen_q), min(kv_len, options.max_seqlen_k)
    causal, lower_right, window = _simplest_band(options, q_len, kv_len, packed is not None)
    return Problem(
        device=q.device,
        dtype=q.dtype,
        batch=batch,
        heads=shape[1],
        kv_heads=k.size(1),
        q_len=q_len,
        kv_len=kv_len,
        head_dim=q.size(3),
        value_dim=shape[3],
        q_strides=strides_of(q, unit=1),
        k_strides=strides_of(k, unit=1),
        v_strides=strides_of(v, unit=1),
        out_strides=output_strides(shape),
        mask_dtype=None if mask is None else mask.dtype,
        mask_strides=(0, 0, 0, 0) if mask is None else strides_of(mask, unit=0),
        causal=causal,
        scale=scale,
        aligned=(q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16 == 0,
        mask_aligned=mask is not None and mask.data_ptr() % 16 == 0,
        lower_right=lower_right,
        window=window,
        softcap=None if options.softcap is None else float(options.softcap),
        sinks=extras.sinks is not None,
        dropout=float(options.dropout),
        lse=lse,
        packed=packed,
    )


def _simplest_band(
    options: Options, q_len: int, kv_len: int, packed: bool
) -> tuple[bool, bool, tuple[int, int] | None]:
    """`causal`, `lower_right` and `window`, less what hides nothing, so that it costs nothing."""
    causal = options.causal or options.right == 0
    lower_right = options.lower_right and (packed or q_len != kv_len)
    left, right = options.left, 0 if causal else options.right
    if left >= (kv_len if lower_right else q_len) - 1:
        left = UNBOUNDED
    if not causal and right >= kv_len - 1:
        right = UNBOUNDED
    if left < UNBOUNDED or 0 < right < UNBOUNDED:
        return causal, lower_right, (left, right)
    if lower_right and q_len == 1:
        return False, False, None
    return causal, lower_right, None


def strides_of(tensor: Tensor, unit: int) -> Strides:
    """Strides as four dimensions, without the arbitrary values that torch keeps for size 1."""
    missing = 4 - tensor.dim()
    b, h, s, d = (1,) * missing + tuple(tensor.shape)
    sb, sh, ss, sd = (0,) * missing + tensor.stride()
    return sb if b != 1 else 0, sh if h != 1 else 0, ss if s != 1 else 0, sd if d != 1 else unit


def _check_placement(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.dtype == k.dtype == v.dtype:
        raise InputError(
            f"attention: q, k and v must have one dtype; they are {q.dtype}, {k.dtype} and "
            f"{v.dtype}. Convert them with .to(dtype)."
        )
    if q.dtype not in FLOATS:
        raise InputError(
            f"attention: the dtype must be float16, bfloat16 or float32, and it is {q.dtype}. "
            "Convert q, k and v with .to(dtype)."
        )
    if not q.device == k.device == v.device:
        raise InputError(
            f"attention: q, k and v must be on one device; they are on {q.device}, {k.device} and "
            f"{v.device}. Move them with .to(device)."
        )


def _check_mask(mask: Tensor, q: Tensor, scores: tuple[int, int, int, int]) -> None:
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise InputError(
            f"attention: the mask must be bool (True attends), or float32 or q's {q.dtype} (added "
            f"to the scores); it is {mask.dtype}. For a mask of ones and zeros, pass mask.bool()."
        )
    if mask.device != q.device:
        raise InputError(
            f"attention: the mask is on {mask.device} and q is on {q.device}. "
            "Move it with mask.to(q.device)."
        )
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > 4 or any(have != want and have != 1 for have, want in pairs):
        raise InputError(
            f"attention: a mask of shape {list(mask.shape)} does not broadcast to [batch, heads, "
            f"queries, keys] = {list(scores)}. For [batch, keys], pass mask[:, None, None, :]."
        )


def _shapes(q: Tensor, k: Tensor, v: Tensor) -> str:
    return f"q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}"
