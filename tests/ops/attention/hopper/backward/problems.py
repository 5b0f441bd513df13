"""Requests for gradients, made without tensors."""

from dataclasses import replace

import torch

from opbuild.ops.attention.protocol import Backward, Problem

MULTIPROCESSORS = 132


def request(batch, heads, q_len, kv_len, head_dim, *, kv_heads=None, value_dim=None, **changes):
    """bf16, `[B, S, H, D]` in memory. `changes` are fields of the problem."""
    kv_heads, value_dim = kv_heads or heads, value_dim or head_dim

    def strides(rows, heads, size):
        return 0 if "packed" in changes else rows * heads * size, size, heads * size, 1

    q, out = strides(q_len, heads, head_dim), strides(q_len, heads, value_dim)
    k, v = strides(kv_len, kv_heads, head_dim), strides(kv_len, kv_heads, value_dim)
    sizes = batch, heads, kv_heads, q_len, kv_len, head_dim, value_dim
    problem = Problem(
        torch.device("cuda", 0), torch.bfloat16, *sizes, q, k, v, out,
        mask_dtype=None, mask_strides=(0, 0, 0, 0), causal=False, scale=0.125,
        aligned=True, lse=True,
    )  # fmt: skip
    return Backward(replace(problem, **changes), out, q, k, v)
