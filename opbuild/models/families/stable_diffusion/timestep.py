"""Makes a denoiser's timestep an input of the graph, not a part of its key."""

import numbers
from typing import Any

import torch

from opbuild.models.families.family import Arguments


def as_input(args: tuple[Any, ...], kwargs: dict[str, Any], floats: bool = True) -> Arguments:
    sample = args[0] if args else kwargs.get("sample")
    timestep = args[1] if len(args) > 1 else kwargs.get("timestep")
    if not isinstance(sample, torch.Tensor):
        return args, kwargs
    if isinstance(timestep, torch.Tensor):
        if timestep.device == sample.device or timestep.dim() or timestep.requires_grad:
            return args, kwargs
        value, dtype = timestep.item(), timestep.dtype
    elif isinstance(timestep, numbers.Integral):
        value, dtype = int(timestep), torch.int64
    elif isinstance(timestep, float) and floats:
        value, dtype = timestep, torch.float64
    else:
        return args, kwargs
    # Unlike a copy from the host, a fill does not wait for the device.
    timestep = torch.full((), value, dtype=dtype, device=sample.device)
    if len(args) > 1:
        return (sample, timestep, *args[2:]), kwargs
    return args, kwargs | {"timestep": timestep}
