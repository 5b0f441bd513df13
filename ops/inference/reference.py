"""The meaning of the inference kernels, in PyTorch. It is also the portable back end."""

from __future__ import annotations

import torch
from torch import Tensor

from opbuild.ops.workspace.reference import append, fits


def rotate(
    x: Tensor, positions: Tensor, rotary_dim: int, interleaved: bool, theta: float
) -> Tensor:
    """Turn pair i of each head of `[B, H, S, D]` by `positions[b, s] / theta^(2i / rotary_dim)`."""
    steps = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=x.device)
    angles = positions[:, None, :, None] * theta ** (-steps / rotary_dim)
    cos, sin = angles.cos().float(), angles.sin().float()
    half = rotary_dim // 2
    first = slice(0, rotary_dim, 2) if interleaved else slice(0, half)
    second = slice(1, rotary_dim, 2) if interleaved else slice(half, rotary_dim)
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


class ReferenceKernels:
    """What a back end brings. Each writes into tensors that the front allocated."""

    def split_heads(
        self, q: Tensor, k: Tensor, v: Tensor, q_out: Tensor, k_out: Tensor, v_out: Tensor
    ) -> None:
        """Copy `[B, H, S, D]` views, and zero the features past D."""
        for x, out in ((q, q_out), (k, k_out), (v, v_out)):
            out[..., : x.size(3)] = x
            out[..., x.size(3) :] = 0

    def rotate_append(
        self,
        qkv: Tensor,
        query: Tensor,
        block: Tensor,
        end: int,
        counter: Tensor | None,
        positions: Tensor | None,
        rotary_dim: int,
        interleaved: bool,
        theta: float,
    ) -> None:
        """Rotate `[B, H + 2 * Hkv, S, D]` into the queries and the block."""
        tokens, kv_heads = qkv.size(2), block.size(2)
        q, k, v = qkv.split([query.size(1), kv_heads, kv_heads], dim=1)
        if rotary_dim:
            if positions is None:
                last = end if counter is None else counter.reshape(())
                positions = torch.arange(-tokens, 0, device=qkv.device)[None] + last
            q, k = (rotate(x, positions, rotary_dim, interleaved, theta) for x in (q, k))
        if counter is not None:
            q = torch.where(fits(counter, tokens, block.size(3)), q, torch.nan)
        query.copy_(q)
        append(block, k, v, end, counter)

    def dequantize(self, weight: Tensor, absmax: Tensor, out: Tensor) -> None:
        """Scale each column in float32, and round once."""
        out.copy_(weight * (absmax.float() / 127))
