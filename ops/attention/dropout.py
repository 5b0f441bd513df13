"""Which weights dropout keeps: one function of a seed and a position, the same on every back end.

No state is carried from one weight to the next, so any tiling, forward or backward, draws the same
bits. All arithmetic is on unsigned 32-bit words. dropout.h is the same in C++, for CPU and GPU.
"""

from __future__ import annotations

import torch
from torch import Tensor

HEAD_STEP, QUERY_STEP, KEY_STEP = 0x9E3779B9, 0xC13FA9A9, 0x91E10DA5
# The multipliers of Chris Wellons's integer hash "lowbias32".
FIRST, SECOND = 0x7FEB352D, 0x846CA68B
_WORD = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """Two words from the device's generator, whose seed and offset they stand for.

    They are drawn by an op of torch's, so graph capture and checkpointing treat them as they do
    any other random tensor.
    """
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)


def random_bits(seed: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """32 bits for each weight, in int64. `head` is `batch * heads + head`; the three broadcast."""
    start, salt = (_mix(_mix(word + head * HEAD_STEP, 0), 0) for word in seed.long().unbind())
    return _mix(start + query * QUERY_STEP + key * KEY_STEP, salt)


def _mix(x: Tensor, salt: Tensor | int) -> Tensor:
    x = x & _WORD
    x = (x ^ (x >> 16)) * FIRST & _WORD
    # The same product modulo 2**32, by a factor that cannot overflow int64.
    return (x ^ (x >> 15) ^ salt) * (SECOND - 2**32) & _WORD
