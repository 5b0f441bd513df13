// Tiles for long GEMMs, which need the most work from each byte.
#include "gemm.cuh"

SPATIAL_INSTANTIATE(kFewLayers, 128, 256);
SPATIAL_INSTANTIATE(kFewLayers, 256, 160);
