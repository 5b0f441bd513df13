"""The spatial kernels for every NVIDIA GPU."""
