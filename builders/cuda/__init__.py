"""Builders for NVIDIA GPUs."""
