"""Attention's backward for Hopper (sm_90a), in CUDA C++ that NVRTC compiles."""

from opbuild.ops.attention.hopper.backward.kernels import HopperBackwardKernels

__all__ = ["HopperBackwardKernels"]
