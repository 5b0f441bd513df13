"""Attention's Triton kernels, for every NVIDIA GPU from Ampere on."""
