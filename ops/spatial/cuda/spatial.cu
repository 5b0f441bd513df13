// The spatial kernels, in parts that compile side by side. Part in launchers.py names them.
#if PART == 0
#include "layer_norm.cuh"
#include "pointwise.cuh"
#else
#include "group_norm.cuh"
#endif
