"""Convolutions and linear layers with fused epilogues, for compute capability 9.0."""
