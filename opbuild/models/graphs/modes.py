"""The settings of torch, per thread or per process, that bear on a call."""

from __future__ import annotations

import torch

from opbuild import _torch

_GETTERS = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    *_torch.BACKEND_SETTINGS,
)


def settings(device_type: str) -> tuple[object, ...]:
    """Return the values that choose kernels and precision."""
    autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    return autocast, *[get() for get in _GETTERS]
