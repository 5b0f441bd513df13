"""Keeps a convolution's weight channels-last only for as long as nobody else could mind.

The kernels need that layout, and there is no room for a second copy. So the one copy goes back to
row-major when `state_dict`, an adapter or a pruner reaches for it, and the next call turns
it again, unless that would part it from a tensor that shares its memory.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from opbuild import _torch
from opbuild.models.graphs.runner import between_replays
from opbuild.plugin.selection import get_accelerator

_LAST = torch.channels_last
_SOLE_OWNER = 2  # The weight, and the storage object through which we ask.
# Any other parent of a convolution is an adapter. peft's LoRA takes either layout.
_PLAIN_PARENTS = ("torch.nn.", "diffusers.models.", "peft.tuners.lora.")

_parents: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def manage(conv: nn.Module) -> bool:
    """Take charge of the layout, unless the user has chosen it or it makes no difference."""
    weight = conv._parameters.get("weight")
    if _is_managed(conv) or not _differs(weight, _LAST):
        return False
    # The hook is also the mark, which copies and pickles thus keep.
    conv.register_state_dict_pre_hook(give_back)
    return True


def release(conv: nn.Module) -> None:
    """Make the weight row-major for good."""
    reorder(conv._parameters.get("weight"), torch.contiguous_format)
    hooks = conv._state_dict_pre_hooks
    for key in [key for key, hook in hooks.items() if hook is give_back]:
        del hooks[key]


def give_back(conv: object, *_: object) -> None:
    """Make a managed weight row-major until a call takes it again."""
    if _is_managed(conv):
        _reorder_in_use(vars(conv)["_parameters"].get("weight"), torch.contiguous_format)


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
        _reorder_in_use(weight, _LAST)


def is_lent(conv: nn.Module) -> bool:
    """Whether a managed weight stays row-major because something else holds its memory."""
    weight: Any = conv._parameters.get("weight")
    return _differs(weight, _LAST) and _is_managed(conv) and _is_shared(weight)


def _is_adapted(conv: nn.Module) -> bool:
    parent = _parents[conv]() if conv in _parents else None
    return parent is not None and not type(parent).__module__.startswith(_PLAIN_PARENTS)


def _is_shared(weight: torch.Tensor) -> bool:
    return _torch.storage_owners(weight.untyped_storage()) != _SOLE_OWNER


def reorder(weight: Any, layout: torch.memory_format) -> None:
    if _differs(weight, layout):
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.data.contiguous(memory_format=layout)


def _reorder_in_use(weight: Any, layout: torch.memory_format) -> None:
    # Other processes would not follow a weight that left shared memory.
    if not _differs(weight, layout) or (weight.is_cpu and weight.is_shared()):
        return
    accelerator = get_accelerator()
    if accelerator.is_capturing():
        return
    with between_replays():
        old = weight.data
        reorder(weight, layout)
        # Work on another stream may still read the old memory, or be about to reuse it.
        if accelerator.on_accelerator(old):
            accelerator.synchronize(old.device.index)


def _differs(weight: Any, layout: torch.memory_format) -> bool:
    return type(weight) is nn.Parameter and not weight.is_contiguous(memory_format=layout)


def _is_managed(conv: object) -> bool:
    hooks = getattr(conv, "__dict__", {}).get("_state_dict_pre_hooks")
    return hooks is not None and give_back in hooks.values()


def _on_new_child(parent: nn.Module, name: str, child: object) -> None:
    give_back(parent)  # It gets a parametrisation.
    note_parent(parent, child)


def _on_new_parameter(module: nn.Module, name: str, parameter: object) -> None:
    if name not in ("weight", "bias"):
        give_back(module)


modules.register_module_module_registration_hook(_on_new_child)
modules.register_module_parameter_registration_hook(_on_new_parameter)
