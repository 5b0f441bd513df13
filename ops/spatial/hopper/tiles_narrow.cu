// Tiles for few outputs or few pixels.
#include "gemm.cuh"

SPATIAL_INSTANTIATE(kFewLayers, 128, 32);
SPATIAL_INSTANTIATE(kManyLayers, 128, 32);
SPATIAL_INSTANTIATE(kFewLayers, 64, 32, true);
SPATIAL_INSTANTIATE(kFewLayers, 128, 64);
SPATIAL_INSTANTIATE(kFewLayers, 128, 96);
