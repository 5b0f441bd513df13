"""The steps round attention: projections, the head transform, rotary positions, cache update."""

from opbuild.ops.inference.front import Inference

__all__ = ["Inference"]
