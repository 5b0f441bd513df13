"""The spatial kernels for the CPU."""
