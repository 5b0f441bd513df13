"""The meaning of the workspace's kernels, in PyTorch. It is also the portable back end."""

from __future__ import annotations

import torch
from torch import Tensor


def append(block: Tensor, key: Tensor, value: Tensor, end: int, counter: Tensor | None) -> None:
    """Copy `[B, H, S, D]` tokens into the S rows of a block that end at `counter`, or else `end`.

    A counter that puts any of them outside the block writes nothing.
    """
    batch, tokens, capacity = key.size(0), key.size(2), block.size(3)
    held, new = block[:, :batch], torch.stack((key, value))
    if counter is None:
        held[:, :, :, end - tokens : end] = new
        return
    rows = (counter.reshape(()) + torch.arange(-tokens, 0, device=key.device)).clamp(
        0, capacity - 1
    )
    held[:, :, :, rows] = torch.where(fits(counter, tokens, capacity), new, held[:, :, :, rows])


def fits(counter: Tensor, tokens: int, capacity: int) -> Tensor:
    """Whether tokens that end at `counter` lie inside the block."""
    return ((counter >= tokens) & (counter <= capacity)).reshape(())


class ReferenceKernels:
    """What a back end brings.

    PyTorch cannot say when a graph is destroyed, so here a block that one captured is never freed.
    """

    def append(
        self, block: Tensor, key: Tensor, value: Tensor, end: int, counter: Tensor | None
    ) -> None:
        append(block, key, value, end, counter)

    def watch_capture(self, tensor: Tensor) -> int | None:
        """Name the capture under way on the tensor's device; None if its end cannot be seen."""
        return None

    def pop_finished_capture(self) -> int | None:
        """A watched capture whose graphs are all destroyed, each once; then None."""
        return None
