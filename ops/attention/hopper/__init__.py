"""Attention kernels for sm_90a, in CUDA C++. attention.cu is the place to start reading."""

from opbuild.ops.attention.hopper.kernels import HopperKernels

__all__ = ["HopperKernels"]
