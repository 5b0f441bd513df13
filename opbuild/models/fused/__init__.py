"""Runs the blocks of the known model families on our spatial and attention ops."""

import sys

from opbuild._lazy import ModuleAliases, lazy_names

_NAMES = {"FusedForward": "forward", "Fusion": "fusion", "fuse": "fusion", "fusion_of": "fusion"}
__all__ = list(_NAMES)
__getattr__, __dir__ = lazy_names(__name__, {k: f"{__name__}.{v}" for k, v in _NAMES.items()})

# Pickled models name their fused forwards by module, and those of version 0.1 lay here.
_MOVED = {f"{__name__}.clip": "opbuild.models.families.clip"} | {
    f"{__name__}.{name}": f"opbuild.models.families.stable_diffusion.{name}"
    for name in ("batching", "convolutional", "transformer")
}
sys.meta_path.append(ModuleAliases(_MOVED))
