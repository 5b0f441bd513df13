"""Notices hooks and blocks that were added after `fuse`, which may call `.view()` on an image."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from opbuild.models.fused import layout
from opbuild.models.fused.forward import row_major_results

SLOTS = frozenset(
    {"down_blocks", "mid_block", "up_blocks", "resnets", "attentions", "upsamplers", "downsamplers"}
)
_FOLLOWED = SLOTS | {"conv_in", "blocks", "conv_out"}  # These three embed a ControlNet's hint.
_LIBRARIES = ("torch.", "diffusers.", "peft.")


@contextlib.contextmanager
def guarded(model: nn.Module) -> Iterator[bool]:
    """For one call of a model, have its blocks hand on row-major images if such code is there."""
    found, waiting = False, [*model._modules.values()]
    while waiting:
        if (module := waiting.pop()) is None:
            continue
        is_unknown = not type(module).__module__.startswith(_LIBRARIES)
        found = found or is_unknown or bool(module._forward_hooks or module._forward_pre_hooks)
        for child in module.children() if is_unknown else ():
            layout.note_parent(module, child)
        is_list = type(module) is nn.ModuleList
        waiting += [
            child for name, child in module._modules.items() if is_list or name in _FOLLOWED
        ]
    token = row_major_results.set(found)
    try:
        yield found
    finally:
        row_major_results.reset(token)
