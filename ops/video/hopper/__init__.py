"""The video op's convolution on Hopper."""
