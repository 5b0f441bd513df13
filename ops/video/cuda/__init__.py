"""The video op on any NVIDIA GPU."""
