"""Triton as a compiler, and the launch of its kernels without it."""
