"""All that a call's checks and its plan depend on, so that both are made once for alike calls."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild.ops.library import needs_dispatcher

_PLAIN = (Tensor, torch.nn.Parameter)


def signature_of(layers: Sequence[Any], kind: type[Any]) -> Hashable | None:
    """None for a call that the kernels may not see, or that the checks will refuse anyway."""
    if needs_dispatcher() or not isinstance(layers, (list, tuple)):
        return None
    grad, key = torch.is_grad_enabled(), list[object]()
    storages: dict[int, int] = {}
    try:
        for layer in layers:
            if not isinstance(layer, kind):
                return None
            for x in layer:
                if x is None:
                    key.append(None)
                elif type(x) in _PLAIN:
                    if (grad and x.requires_grad) or x.is_neg():
                        return None
                    storage = x.untyped_storage()
                    start = storage.data_ptr()
                    # Which tensors share a storage, and where in it they lie, decides overlaps.
                    place = storages.setdefault(start, len(storages)), x.storage_offset()
                    memory = start % 16, storage.nbytes()
                    key.append((x.shape, x.stride(), x.dtype, x.device, place, memory))
                elif isinstance(x, (float, int)):
                    key.append(x)
                else:
                    return None
    except RuntimeError:  # A sparse or nested tensor.
        return None
    return kind, *key
