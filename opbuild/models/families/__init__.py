"""The model families that `optimize` knows."""

from __future__ import annotations

from opbuild.models.families import clip, stable_diffusion
from opbuild.models.families.family import Block, Model
from opbuild.models.fused.forward import class_path

FAMILIES = [clip.FAMILY, stable_diffusion.FAMILY]


def block_named(path: str) -> Block | None:
    return next((each.blocks[path] for each in FAMILIES if path in each.blocks), None)


def model_of(module: object) -> Model:
    """What is known of this model's class, or of its nearest base."""
    paths = map(class_path, module.__class__.__mro__)
    found = (each.models[path] for path in paths for each in FAMILIES if path in each.models)
    return next(found, Model(graphed=None))
