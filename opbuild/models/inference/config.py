"""The settings that the attention layer and the *Op modules share."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from opbuild.errors import InputError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(kw_only=True)
class InferenceConfig:
    """Sizes are for the whole model, before `mp_size` ranks divide the heads. -1 means unset."""

    hidden_size: int = -1
    heads: int = -1
    # Key and value heads, where groups of query heads share them.
    num_kv: int = -1
    mp_size: int = 1
    # With int8, weights are stored quantised, and activations are float16.
    dtype: torch.dtype = torch.float16
    # A layer fills this in, in its own copy.
    layer_id: int = -1
    scale_attn_by_inverse_layer_idx: bool = False
    # Create a layer's weights on the accelerator instead of the CPU.
    bigscience_bloom: bool = False
    # LinearOp's weights are [out, in].
    transposed_mode: bool = False

    # A KV cache holds the most tokens in this range that fit in memory.
    max_out_tokens: int = 1024
    min_out_tokens: int = 1
    triangular_masking: bool = True
    # A token sees only the last `window_size` tokens, itself included.
    local_attention: bool = False
    window_size: int = 256
    rotary_dim: int = -1
    # Pair feature i with i + rotary_dim / 2 (Llama), or else 2i with 2i + 1 (GPT-J).
    rotate_half: bool = False
    rotate_every_two: bool = True
    rope_theta: float = 10000.0

    def __post_init__(self) -> None:
        if self.dtype not in (*FLOATS, torch.int8):
            raise InputError(
                f"dtype must be torch.float32, float16, bfloat16 or int8; it is {self.dtype!r}."
            )
        require_positive(
            mp_size=self.mp_size, max_out_tokens=self.max_out_tokens, window_size=self.window_size
        )


def activation_dtype(config: InferenceConfig) -> torch.dtype:
    """The dtype of everything but quantised weights."""
    return torch.float16 if config.dtype == torch.int8 else config.dtype


def require_positive(**values: object) -> None:
    """Refuse, by name, a value that is not a positive integer."""
    for name, value in values.items():
        if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool) or value < 1:
            raise InputError(f"{name} must be a positive integer, and it is {value!r}.")


def divided(total: int, name: str, parts: int, parts_name: str) -> int:
    """`total / parts`, which must be whole."""
    if total % parts:
        raise InputError(f"{name} ({total}) must be a multiple of {parts_name} ({parts}).")
    return total // parts
