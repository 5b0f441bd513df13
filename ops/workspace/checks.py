"""The workspace's refusals."""

from __future__ import annotations

import torch
from torch import Tensor

from opbuild.errors import InputError
from opbuild.ops.workspace import memory


def check_fits(end: int, tokens: int, max_tokens: int) -> None:
    """Refuse a write that leaves the cache's rows."""
    if end > max_tokens:
        raise InputError(
            f"The sequence would reach {end} tokens, and its KV cache holds {max_tokens}. Raise "
            "max_out_tokens (for a KVCache, call grow), or start a new sequence."
        )
    if end < tokens:
        raise InputError(
            f"{tokens} new tokens cannot end at {end}. The length (end, or token_idx) counts "
            "every token in the cache, the new ones included."
        )


def check_counter(counter: Tensor | None, tokens: int, block: Tensor) -> None:
    """`check_fits` for a length on the device. A capture cannot wait for it; the kernel looks."""
    if counter is not None and not memory.is_capturing(block.device):
        check_fits(int(counter), tokens, block.size(3))


def check_outside_capture(action: str, device: torch.device) -> None:
    """Refuse to make lasting memory while a graph is recorded or traced."""
    if torch.compiler.is_compiling() or memory.is_capturing(device):
        raise InputError(
            f"Cannot {action} while a graph is being captured or compiled: its memory must outlast "
            "the graph's runs. Do it first, with allocate_workspace or with one eager call."
        )
