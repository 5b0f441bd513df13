// Tiles for short products in many waves, where the epilogue must hide.
#include "product.cuh"

SPATIAL_INSTANTIATE(kFewLayers, 128, 128, true);
SPATIAL_INSTANTIATE(kFewLayers, 128, 160, true);
