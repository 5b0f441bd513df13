"""The inference op's refusals."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opbuild.errors import InputError
from opbuild.ops.checks import FLOATS, check_count, check_dense, shown
from opbuild.ops.library import Call


def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None, absmax: Tensor | None) -> None:
    """Refuse a GEMM whose operands do not fit."""
    check_dense("input", x)
    check_dense("weight", weight)
    if x.dim() == 0 or weight.dim() != 2 or x.shape[-1] != weight.shape[0]:
        raise InputError(
            f"linear: the input is {shown(x)} and the weight is {shown(weight)}. The weight must "
            "be [in, out]; for an nn.Linear's, pass weight.t()."
        )
    if absmax is not None:
        check_dense("absmax", absmax)
    elif weight.dtype == torch.int8:
        raise InputError(
            "linear: an int8 weight needs absmax, the largest magnitude in each output channel."
        )
    if bias is not None:
        check_dense("bias", bias)
        if bias.shape != weight.shape[1:]:
            raise InputError(f"linear: the bias must be [{weight.shape[1]}]; it is {shown(bias)}.")
    for name, other in (("weight", weight if absmax is None else absmax), ("bias", bias)):
        if other is not None and (
            other.device != x.device
            or (other.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type))
        ):
            raise InputError(
                f"linear: the input is {shown(x)} and the {name} is {shown(other)}. Give them "
                "one dtype and device with .to()."
            )


def dequantize(call: Call) -> None:
    """Refuse anything but an int8 matrix and one range for each of its columns."""
    weight, absmax = call.weight, call.absmax
    check_dense("weight", weight)
    _check_float("absmax", absmax, 1, "[out]")
    if (
        weight.dtype != torch.int8
        or weight.shape[1:] != absmax.shape
        or weight.device != absmax.device
    ):
        raise InputError(
            "A quantised weight is int8 [in, out], with absmax [out] on the same device; these "
            f"are {shown(weight)} and {shown(absmax)}."
        )


def split_heads(call: Call) -> None:
    """Refuse tensors that cannot be split into this many heads."""
    query, heads, pad_to = call.query, call.heads, call.pad_to
    check_count("heads", heads)
    if pad_to != 0:
        check_count("pad_to", pad_to)
    for name, x in (("query", query), ("key", call.key), ("value", call.value)):
        _check_float(name, x, 3, "[batch, tokens, features]")
        if x.shape[2] % heads:
            raise InputError(
                f"{name} has {x.shape[2]} features, which {heads} heads do not divide. Pass the "
                "number of heads on this rank."
            )
        if (x.dtype, x.device) != (query.dtype, query.device):
            raise InputError(
                f"query is {shown(query)} and {name} is {shown(x)}. Give them one dtype and "
                "device with .to()."
            )


def check_fused(qkv: Tensor, kv_heads: int, size: int, rotary_dim: int, theta: float) -> int:
    """Check a fused projection against a cache's heads, and count its query heads."""
    _check_float("qkv", qkv, 3, "[batch, tokens, features]")
    heads = qkv.shape[2] // size - 2 * kv_heads
    if qkv.shape[2] % size or heads < 1:
        raise InputError(
            f"qkv has {qkv.shape[2]} features, and its cache has {kv_heads} heads of {size}. It "
            f"must have (query heads + {2 * kv_heads}) * {size}."
        )
    if not isinstance(rotary_dim, int) or not 0 <= rotary_dim <= size or rotary_dim % 2:
        raise InputError(
            f"rotary_dim must be even and at most the head size, {size}; it is {rotary_dim!r}."
        )
    if not isinstance(theta, (int, float)) or not 0 < theta < math.inf:
        raise InputError(f"The rotary base, theta, must be a positive number; it is {theta!r}.")
    return heads


def checked_positions(positions: Tensor, qkv: Tensor) -> Tensor:
    """Positions as int64 `[B, S]`."""
    check_dense("positions", positions)
    batch, tokens, _ = qkv.shape
    fits = positions.shape in ((tokens,), (1, tokens), (batch, tokens))
    if (
        not fits
        or positions.dtype not in (torch.int32, torch.int64)
        or positions.device != qkv.device
    ):
        raise InputError(
            f"Positions must be int32 or int64 on {qkv.device}, one for each new token: "
            f"[{batch}, {tokens}] or [{tokens}]. These are {shown(positions)}."
        )
    return positions.long().expand(batch, tokens)


def _check_float(name: str, x: Tensor, dims: int, layout: str) -> None:
    check_dense(name, x)
    if x.dim() != dims or x.dtype not in FLOATS:
        raise InputError(
            f"{name} must be {layout} in float32, float16 or bfloat16; it is {shown(x)}."
        )
