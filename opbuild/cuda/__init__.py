"""NVIDIA's driver, reached without torch and without a toolkit."""
