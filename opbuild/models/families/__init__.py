"""The model families that `optimize` knows."""

from __future__ import annotations

from collections.abc import Sequence

from opbuild.models.families import clip, other, stable_diffusion, wan_vae
from opbuild.models.families.dit import flux, qwen_image, sd3, wan
from opbuild.models.families.family import Block, Family, Model
from opbuild.models.fused.forward import class_path

FAMILIES = [
    clip.FAMILY,
    stable_diffusion.FAMILY,
    flux.FAMILY,
    sd3.FAMILY,
    wan.FAMILY,
    qwen_image.FAMILY,
    wan_vae.FAMILY,
    other.FAMILY,
]


def block_named(path: str, families: Sequence[Family] = FAMILIES) -> Block | None:
    return next((each.blocks[path] for each in families if path in each.blocks), None)


def families_of(module: object) -> Sequence[Family]:
    """The family of this model or block, or of its nearest base. Anything else may hold any."""
    for path in map(class_path, module.__class__.__mro__):
        for family in FAMILIES:
            if path in family.models or path in family.blocks:
                return [family]
    return [family for family in FAMILIES if family.fallback(module)] or FAMILIES


def model_of(module: object) -> Model:
    """What is known of this model's class, or of its nearest base."""
    paths = map(class_path, module.__class__.__mro__)
    found = (each.models[path] for path in paths for each in FAMILIES if path in each.models)
    claimed = filter(None, (each.fallback(module) for each in FAMILIES))
    return next(found, None) or next(claimed, Model(graphed=None))
