"""Attention with the meaning of torch's `scaled_dot_product_attention`, for inference."""

from opbuild.ops.attention.front import Attention
from opbuild.ops.attention.protocol import Kernel, Kernels, Problem

__all__ = ["Attention", "Kernel", "Kernels", "Problem"]
