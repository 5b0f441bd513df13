"""Modulated norms and linear layers with epilogues, for diffusion transformers."""

from opbuild.ops.transformer.front import DiffusionTransformer
from opbuild.ops.transformer.layers import Linear, Norm

__all__ = ["DiffusionTransformer", "Linear", "Norm"]
