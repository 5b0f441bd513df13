// Tiles for long products, which need the most work from each byte.
#include "product.cuh"

SPATIAL_INSTANTIATE(kFewLayers, 128, 256);
SPATIAL_INSTANTIATE(kFewLayers, 256, 160);
