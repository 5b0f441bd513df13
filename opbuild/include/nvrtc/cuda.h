// Of the driver's header, device code needs the tensor map alone.
#pragma once

#include <stdint.h>

struct alignas(128) CUtensorMap_st {
  uint64_t opaque[16];
};
using CUtensorMap = CUtensorMap_st;
