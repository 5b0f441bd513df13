"""Norms, activations, GEMMs and resampling for diffusion models, on channels-last images."""

from opbuild.ops.spatial.front import SpatialInference
from opbuild.ops.spatial.layout import Shortcut

__all__ = ["Shortcut", "SpatialInference"]
