"""What makes a call of attention valid, and how a valid one is described to a back end."""

from __future__ import annotations

import math
from numbers import Real

import torch
from torch import Tensor

from opbuild.errors import InputError, UnsupportedError
from opbuild.ops.attention.protocol import Problem, Strides
from opbuild.ops.attention.reference import default_scale
from opbuild.ops.checks import FLOATS, check_dense

MAX_HEAD_DIM = 512


def check_types(
    q: object, k: object, v: object, mask: object, causal: object, scale: object
) -> None:
    """Refuse arguments of the wrong Python type."""
    for name, tensor in (("q", q), ("k", k), ("v", v), ("mask", mask)):
        if name != "mask" or tensor is not None:
            check_dense(name, tensor, "attention", "Make it dense, or pad it and pass a mask.")
    if not isinstance(causal, (int, torch.SymBool)):
        raise InputError(f"attention: causal must be True or False, not {type(causal).__name__}.")
    if scale is not None and not isinstance(scale, (float, int, Real, torch.SymFloat)):
        raise InputError(f"attention: scale must be a number or None, not {type(scale).__name__}.")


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


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Problem:
    """Check a call and describe it. Unlike a back end's problems, this one may have empty sizes."""
    check_types(q, k, v, mask, causal, scale)
    shape = output_shape(q, k, v, mask)
    scale = default_scale(q.size(3)) if scale is None else float(scale)
    if not math.isfinite(scale):
        raise InputError(f"attention: scale must be finite, and it is {scale}.")
    return Problem(
        device=q.device,
        dtype=q.dtype,
        batch=shape[0],
        heads=shape[1],
        kv_heads=k.size(1),
        q_len=shape[2],
        kv_len=k.size(2),
        head_dim=q.size(3),
        value_dim=shape[3],
        q_strides=_strides(q, unit=1),
        k_strides=_strides(k, unit=1),
        v_strides=_strides(v, unit=1),
        out_strides=output_strides(shape),
        mask_dtype=None if mask is None else mask.dtype,
        mask_strides=(0, 0, 0, 0) if mask is None else _strides(mask, unit=0),
        causal=bool(causal),
        scale=scale,
        aligned=(q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16 == 0,
        mask_aligned=mask is not None and mask.data_ptr() % 16 == 0,
    )


def _strides(tensor: Tensor, unit: int) -> Strides:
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
