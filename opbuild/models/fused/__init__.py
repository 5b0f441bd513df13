"""Runs the blocks of diffusers' models and CLIP's layers on our spatial and attention ops."""

from opbuild.models.fused.forward import FusedForward
from opbuild.models.fused.fusion import Fusion, fuse, fusion_of

__all__ = ["FusedForward", "Fusion", "fuse", "fusion_of"]
