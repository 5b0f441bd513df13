"""Keeps a convolution's weight channels-last only for as long as nobody else could mind.

The kernels need that layout, and there is no room for a second copy. So the one copy goes back to
row-major when `state_dict`, an adapter or a pruner reaches for it, and the next call turns
it again, unless that would part it from a tensor that shares its memory.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from opbuild import _torch
from opbuild.models.graphs.runner import between_replays, in_foreign_capture
from opbuild.plugin.selection import get_accelerator

_LAST = torch.channels_last
_SOLE_OWNER = 2  # The weight, and the storage object through which we ask.
# Any other parent of a convolution is an adapter. peft's LoRA takes either layout.
_PLAIN_PARENTS = ("torch.nn.", "diffusers.models.", "peft.tuners.lora.")

_parents: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()
_pinned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Keeper:
    """Takes one model's weights back before its runner looks at them, so its graphs still fit."""

    loans = 0
    """How often any weight has gone into a state dict."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._seen = weakref.ref(model), Keeper.loans
        self._lent: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def take_back(self) -> None:
        if self._seen != Keeper.loans and (model := self._model()) is not None:
            self._seen, self._lent = Keeper.loans, weakref.WeakSet(model.modules())
        for conv in list(self._lent) if self._lent else ():
            take(conv)
            if not is_lent(conv):
                self._lent.discard(conv)


def manage(conv: nn.Module) -> bool:
    """Take charge of the layout, unless the user has chosen it or it makes no difference."""
    weight = conv._parameters.get("weight")
    if _is_managed(conv) or not _differs(weight, _LAST):
        return False
    # The hook is also the mark, which copies and pickles thus keep.
    conv.register_state_dict_pre_hook(_lend)
    return True


def release(conv: nn.Module) -> None:
    """Make the weight row-major for good."""
    reorder(conv._parameters.get("weight"), torch.contiguous_format)
    _pinned.discard(conv)
    hooks = conv._state_dict_pre_hooks
    for key in [key for key, hook in hooks.items() if hook is _lend]:
        del hooks[key]


def _lend(conv: nn.Module, *_: object) -> None:
    Keeper.loans += 1
    give_back(conv)


def give_back(conv: object) -> None:
    """Make a managed weight row-major until a call takes it again."""
    if _is_managed(conv):
        _reorder_in_use(conv, torch.contiguous_format)


def pin_if_captured(module: nn.Module) -> None:
    """A graph of the user's own would go on reading the weights as they lie now."""
    if in_foreign_capture():
        _pinned.update(filter(_is_managed, module.modules()))


def note_parent(parent: nn.Module, child: Any) -> None:
    """Keep a managed weight row-major for as long as an adapter holds its layer."""
    if _is_managed(child):
        _parents[child] = weakref.ref(parent)
        if _is_adapted(child):
            give_back(child)


def take(conv: nn.Module) -> None:
    """Make a managed weight channels-last again."""
    weight: Any = conv._parameters.get("weight")
    if (
        _differs(weight, _LAST)
        and _is_managed(conv)
        and not (_is_adapted(conv) or _is_shared(weight))
    ):
        _reorder_in_use(conv, _LAST)


def is_lent(conv: nn.Module) -> bool:
    """Whether a managed weight stays row-major because something else holds its memory."""
    weight: Any = conv._parameters.get("weight")
    return _is_managed(conv) and _differs(weight, _LAST) and _is_shared(weight)


def _is_adapted(conv: nn.Module) -> bool:
    parent = _parents[conv]() if conv in _parents else None
    return parent is not None and not type(parent).__module__.startswith(_PLAIN_PARENTS)


def _is_shared(weight: torch.Tensor) -> bool:
    return _torch.storage_owners(weight.untyped_storage()) != _SOLE_OWNER


def reorder(weight: Any, layout: torch.memory_format) -> None:
    if _differs(weight, layout):
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.data.contiguous(memory_format=layout)


def _reorder_in_use(conv: Any, layout: torch.memory_format) -> None:
    weight = conv._parameters.get("weight")
    # Other processes would not follow a weight that left shared memory.
    if not _differs(weight, layout) or conv in _pinned or (weight.is_cpu and weight.is_shared()):
        return
    accelerator = get_accelerator()
    if accelerator.is_capturing():
        return
    with between_replays():
        # Work on another stream may still read the memory, or be about to reuse it.
        wait = partial(accelerator.synchronize, weight.device.index)
        if is_busy := accelerator.on_accelerator(weight):
            wait()
        shared = _is_shared(weight) or not _fills_its_own_memory(weight)
        old = weight.data
        reorder(weight, layout)
        if not shared:
            # At the same address, the model's graphs serve again once the layout is back.
            with torch.inference_mode(weight.is_inference()):
                weight.data = old.as_strided(old.shape, weight.stride()).copy_(weight.data)
        if is_busy:
            wait()


def _fills_its_own_memory(weight: torch.Tensor) -> bool:
    storage = weight.untyped_storage()
    return bool(storage.resizable()) and storage.nbytes() == weight.nbytes  # Not a mapped file.


def _differs(weight: Any, layout: torch.memory_format) -> bool:
    is_kernel = type(weight) is nn.Parameter and weight.dim() == 4
    return is_kernel and not weight.is_contiguous(memory_format=layout)


def _is_managed(conv: object) -> bool:
    hooks = getattr(conv, "__dict__", {}).get("_state_dict_pre_hooks")
    return hooks is not None and _lend in hooks.values()


def _on_new_child(parent: nn.Module, name: str, child: object) -> None:
    give_back(parent)  # It gets a parametrisation.
    note_parent(parent, child)


def _on_new_parameter(module: nn.Module, name: str, parameter: object) -> None:
    if name not in ("weight", "bias"):
        give_back(module)


modules.register_module_module_registration_hook(_on_new_child)
modules.register_module_parameter_registration_hook(_on_new_parameter)
