"""The C++ and CUDA compiler: the host compiler, nvcc and ninja."""
