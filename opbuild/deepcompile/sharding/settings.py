"""The arguments of `shard`, checked."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import torch

from opbuild.errors import InputError, UnsupportedError
from opbuild.plugin.accelerator import Accelerator

_BUCKETS = 16
_LARGEST_BUCKET = 128 << 20


@dataclass(frozen=True)
class Settings:
    accelerator: Accelerator
    backend: str
    budget: int | None
    compute_dtype: torch.dtype | None
    bucket_bytes: int
    cast_inputs: bool

    @cached_property
    def device(self) -> torch.device:
        """Read once the process group is joined, which may choose it."""
        return torch.empty(0, device=self.accelerator.current_device_name()).device


def default_bucket_bytes(model_bytes: int) -> int:
    """Not a function of the budget: the least budget that a BudgetError states must work."""
    return max(1, min(_LARGEST_BUCKET, model_bytes // _BUCKETS))


def check_backend(backend: object) -> None:
    if backend not in ("inductor", "eager"):
        raise InputError(f'backend={backend!r} is unknown. Choose "inductor" or "eager".')


def check_compute_dtype(dtype: object) -> None:
    if dtype is torch.float16:
        raise UnsupportedError(
            "compute_dtype=torch.float16 needs loss scaling, and GradScaler would see only this "
            "rank's overflows.\n  Use torch.bfloat16."
        )
    if dtype not in (None, torch.bfloat16, torch.float32):
        raise InputError(f"compute_dtype={dtype!r} must be torch.bfloat16, torch.float32 or None.")


def parse_timeout(timeout: object) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, (int, float)) or not 0 < seconds < math.inf:
        raise InputError(
            f"timeout={timeout!r} must be a positive number of seconds or a timedelta."
        )
    return timedelta(seconds=seconds)
