"""Ops by name and device. Modules hold none, so they can be moved, copied and pickled."""

from __future__ import annotations

from typing import Any

import torch

from opbuild.plugin.selection import get_accelerator, load_op


class _Table:
    """Attributes, not a dict: torch.compile would not see a key that was added while it traced."""


_ops = _Table()
_accelerators: dict[str, object] = {}


def op_for(name: str, device: torch.device) -> Any:
    """The op that the accelerator of this device gives for a name."""
    return getattr(_ops, _load(name, device.type))


def _load(name: str, device_type: str) -> str:
    slot = f"{name}_{device_type}"
    accelerator = get_accelerator(device_type)
    if _accelerators.get(slot) is not accelerator:
        setattr(_ops, slot, load_op(name, device=device_type))
        _accelerators[slot] = accelerator
    return slot


# torch.compile runs `_load` instead of tracing it, so a module's first call can be a compiled one.
# This is all that assume_constant_result does, without the second or more of importing dynamo.
vars(_load)["_dynamo_marked_constant"] = True
