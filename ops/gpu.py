"""What the ops need to know of a GPU."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from opbuild import settings
from opbuild.errors import InputError

HOPPER = 90


class Gpu(NamedTuple):
    capability: int
    """As Triton writes it: 90 is compute capability 9.0. It is 0 for a GPU that is not NVIDIA's."""
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        """Whether to plan with the kernels that only Hopper has."""
        return self.capability == HOPPER and not settings.switch("OPBUILD_NO_HOPPER")


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    try:
        facts = torch.cuda.get_device_properties(device)
    except ValueError:
        raise InputError(
            f"This op was loaded for a GPU, and its tensors are on {device}. Move them with "
            ".to('cuda'), or load the op for their device."
        ) from None
    capability = 0 if torch.version.hip else facts.major * 10 + facts.minor
    return Gpu(capability, facts.multi_processor_count)
