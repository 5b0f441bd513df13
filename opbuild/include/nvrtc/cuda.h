// Of the driver's header, device code needs the tensor map alone.
#pragma once

#include <stdint.h>

// The copy engine needs 64. At 128, a map lies in one cache line, which one prefetch then covers.
struct alignas(128) CUtensorMap_st {
  uint64_t opaque[16];
};
using CUtensorMap = CUtensorMap_st;
