"""Builders in plain PyTorch, for accelerators that bring none of their own."""
