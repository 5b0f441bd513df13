// The workspace's kernels on CUDA.
#include "copy_cuda.cuh"
