"""NVRTC as a compiler of the engine: device code in, cubins and their signatures out."""
