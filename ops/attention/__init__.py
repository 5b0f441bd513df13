"""Attention with the meaning of torch's `scaled_dot_product_attention`, and more options."""

from opbuild.ops.attention.front import Attention
from opbuild.ops.attention.protocol import (
    Backward,
    BackwardTensors,
    Extras,
    Kernel,
    Kernels,
    Problem,
    TrainingKernels,
)

__all__ = [
    "Attention",
    "Backward",
    "BackwardTensors",
    "Extras",
    "Kernel",
    "Kernels",
    "Problem",
    "TrainingKernels",
]
