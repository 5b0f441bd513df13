"""Clipping by the norm over all ranks."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from opbuild import _torch
from opbuild.deepcompile.sharding.params import local
from opbuild.deepcompile.sharding.registry import engine_of
from opbuild.errors import InputError


def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale all gradients so that their norm over every rank is at most `max_norm`.

    Returns the norm before clipping. torch's own function gives the same result on a sharded
    model, with one collective for each parameter where this has one in all.
    """
    engine = engine_of(model)
    if not float(max_norm) >= 0 or not 0 < float(norm_type) <= math.inf:
        raise InputError(
            f"max_norm={max_norm} must not be negative, and norm_type={norm_type} must be positive."
        )
    engine.finish_gradients("clip_grad_norm_()")
    with torch.no_grad(), _torch.DisableTorchFunctionSubclass():
        grads = {p: local(p.parameter.grad) for p in engine.params if p.parameter.grad is not None}
        # What several ranks hold is counted by the first of them.
        first = not engine.split.rank
        counted = [g for p, g in grads.items() if g.numel() and (first or not p.is_replicated)]
        ours = torch.zeros((), device=engine.settings.device)
        if counted and not engine.split.replica:
            norms = _torch.foreach_norm(counted, float(norm_type))
            ours = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
        total = engine.peers.norm(ours.float(), float(norm_type))
        if grads:
            _torch.foreach_mul_(list(grads.values()), (max_norm / (total + 1e-6)).clamp(max=1.0))
    return total
