"""Projections and the head transform, as modules with DeepSpeed's arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from opbuild.errors import InputError
from opbuild.models.inference.config import InferenceConfig, require_positive
from opbuild.models.inference.loaded import op_for

Triple = tuple[Tensor, Tensor, Tensor]

_PADDED_HEAD_SIZES = (32, 64, 128)


class ConfiguredOp(torch.nn.Module):
    """A module with no weights. It runs on the device of its arguments."""

    def __init__(self, config: InferenceConfig | None = None) -> None:
        super().__init__()
        if not isinstance(config, (InferenceConfig, type(None))):
            raise InputError(f"config must be an InferenceConfig, not {type(config).__name__}.")
        self.config = config or InferenceConfig()


class LinearOp(ConfiguredOp):
    """`input @ weight`, with an optional bias and split into heads."""

    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        add_bias: bool = True,
        do_flash_attn: bool = False,
        num_heads: int = 1,
        external_cache: bool | None = None,
        num_layers: int | None = None,
        *,
        absmax: Tensor | None = None,
    ) -> Tensor | Triple:
        """The product; with `do_flash_attn`, its thirds as q, k and v of `[B, num_heads, S, D]`.

        An int8 weight stands for `weight * absmax / 127`. `external_cache` and `num_layers` are
        accepted and unused, as in DeepSpeed.
        """
        op = op_for("inference", device_of("input", input))
        if self.config.transposed_mode:
            device_of("weight", weight)
            weight = weight.transpose(0, -1)
        out: Tensor = op.linear(input, weight, bias if add_bias else None, absmax)
        if not do_flash_attn:
            return out
        if out.size(-1) % 3:
            raise InputError(
                f"do_flash_attn splits the product into q, k and v, and 3 does not divide its "
                f"{out.size(-1)} features. Pass a fused [in, 3 * heads * head size] weight."
            )
        split: Triple = op.split_heads(*out.tensor_split(3, dim=-1), num_heads)
        return split


class PadTransformOp(ConfiguredOp):
    """`[B, S, heads * D]` to `[B, heads, S, D]`, for queries, keys and values in one launch."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, heads: int, do_flash_attn: bool = False
    ) -> Triple:
        """With `do_flash_attn`, D is zero-padded to 32, 64 or 128; a larger D stays as it is."""
        op = op_for("inference", device_of("query", query))
        require_positive(heads=heads)
        pad_to = 0
        if do_flash_attn and query.dim() > 0:
            for size in reversed(_PADDED_HEAD_SIZES):
                if query.size(-1) <= size * heads:
                    pad_to = size
        split: Triple = op.split_heads(query, key, value, heads, pad_to)
        return split


def device_of(name: str, tensor: object) -> torch.device:
    """The device of an argument that must be a tensor."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    return tensor.device
