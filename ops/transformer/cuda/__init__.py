"""The transformer op's kernels for every NVIDIA GPU."""
