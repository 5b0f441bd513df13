// Tiles for short GEMMs in many waves, where the epilogue must hide.
#include "gemm.cuh"

SPATIAL_INSTANTIATE(kFewLayers, 128, 128, true);
SPATIAL_INSTANTIATE(kFewLayers, 128, 160, true);
