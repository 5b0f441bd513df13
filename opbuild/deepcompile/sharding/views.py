"""The two ways in which a model shows its shards: flat, or as DTensors over the same memory.

The graphs and the runtime know only the flat ones, so a DTensor costs nothing inside a pass.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from opbuild import _torch
from opbuild.deepcompile.sharding.params import Param, local
from opbuild.deepcompile.sharding.shard_grad import Owner, ShardGrad
from opbuild.errors import InputError, UnsupportedError


class FlatView:
    """The parameters are the shards themselves."""

    def __init__(self, params: Sequence[Param], owner: Owner) -> None:
        self._params, self._owner = params, weakref.ref(owner)

    def refresh(self) -> bool:
        """Before a pass, take over what was done to the parameters. True if any was written to."""
        return False  # the runtime sees that for itself

    def lend_gradients(self) -> None:
        """Make `shard.grad` what the user has left as the parameter's gradient."""

    def return_gradients(self, incomplete: bool) -> None:
        """Show the user what the runtime has made of it, which may be one part of several."""
        for param in self._params if incomplete else ():
            ShardGrad.mark(param.shard.grad, self._owner())

    def run_hooks(self) -> None:
        """After a backward pass whose gradients are complete."""


class DTensorView(FlatView):
    def __init__(self, params: Sequence[Param], owner: Owner) -> None:
        super().__init__(params, owner)
        # A write to a DTensor moves its own version counter, and not that of its local tensor.
        self._versions: list[int] = []
        self._grad_versions: dict[Param, int] = {}

    def refresh(self) -> bool:
        for param in self._params:
            _check(param)
            param.shard.requires_grad_(param.dtensor.requires_grad)
        before = self._versions
        self._versions = [_torch.version_of(param.dtensor) for param in self._params]
        return before != self._versions

    def lend_gradients(self) -> None:
        for param in self._params:
            grad = param.dtensor.grad
            param.shard.grad = flat = None if grad is None else _flat_gradient(param)
            if flat is not None and self._grad_versions.get(param) != _torch.version_of(grad):
                torch.autograd.graph.increment_version(flat)

    def return_gradients(self, incomplete: bool) -> None:
        for param in self._params:
            # Left with the DTensor alone, so that zero_grad() frees it.
            flat, param.shard.grad = param.shard.grad, None
            if flat is None:
                continue
            if param.dtensor.grad is None:
                param.dtensor.grad = param.wrap(flat)
            elif (theirs := _flat_gradient(param)) is not flat:
                # Autograd has brought a term that the loss took from the DTensor itself.
                param.dtensor.grad = param.wrap(flat.add_(theirs))
            self._grad_versions[param] = _torch.version_of(param.dtensor.grad)

    def run_hooks(self) -> None:
        for dtensor in (param.dtensor for param in self._params):
            if dtensor._post_accumulate_grad_hooks and dtensor.grad is not None:
                for hook in list(dtensor._post_accumulate_grad_hooks.values()):
                    hook(dtensor)


def show_as_dtensor(param: Param) -> None:
    """Put a DTensor in the shard's place, with the attributes that the user had set."""
    mesh, (start, stop) = param.split.mesh, param.span
    assert mesh is not None
    whole = torch.empty(param.shape, device="meta")
    rows = (stop - start) // whole[0].numel() if param.shape and param.numel else 0
    part = param.shard.detach()[: stop - start].view(
        (rows, *param.shape[1:]) if param.shape else ()
    )
    placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0) if param.shape else Replicate()]
    dtensor = DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())
    param.dtensor = nn.Parameter(dtensor, param.shard.requires_grad)
    vars(param.dtensor).update(vars(param.shard))
    for module, attribute in param.owners:
        module._parameters[attribute] = param.dtensor


def _check(param: Param) -> None:
    if param.dtensor._backward_hooks:
        raise UnsupportedError(
            f"'{param.name}' has a hook from register_hook(), but autograd never sees its gradient."
            "\n  Use register_post_accumulate_grad_hook(), or edit .grad after backward()."
        )
    shares = local(param.dtensor).untyped_storage() is param.shard.untyped_storage()
    if not shares or any(m._parameters.get(name) is not param.dtensor for m, name in param.owners):
        raise InputError(
            f"'{param.name}' was replaced, moved or cast after fully_shard().\n"
            "  Do that before, or pass compute_dtype. Copy values in with load_state_dict()."
        )


def _flat_gradient(param: Param) -> Tensor:
    """The flat tensor under the DTensor's gradient. One that the user made is given one."""
    grad, dtensor = param.dtensor.grad, param.dtensor
    if not isinstance(grad, DTensor):
        flat = param.cut(grad)
    else:
        if grad.placements != dtensor.placements:
            grad = grad.redistribute(placements=dtensor.placements)
        part = local(grad)
        flat = _torch.base_of(part)
        if (
            flat is not None
            and grad is dtensor.grad
            and flat.shape == param.shard.shape
            and part.is_contiguous()
            and part.storage_offset() == flat.storage_offset()
        ):
            return cast(Tensor, flat)
        flat = param.pad(part.detach())
    dtensor.grad = param.wrap(flat)
    return flat
