// Tiles that fill the GPU in about one wave.
#include "gemm.cuh"

SPATIAL_INSTANTIATE(kFewLayers, 128, 128);
SPATIAL_INSTANTIATE(kFewLayers, 128, 160);
SPATIAL_INSTANTIATE(kManyLayers, 128, 160);
SPATIAL_INSTANTIATE(kFewLayers, 64, 160, true);
