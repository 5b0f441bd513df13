// Copies through the maps of tensor_maps.py, for the forward and the backward alike.
#pragma once

#include <opbuild/sm90/ptx.cuh>

namespace tensor_maps {

using namespace opbuild::sm90;

constexpr int kPackedRows = 1 << 30;

// TMA's coordinates of a row.
struct Place {
  int row, head, batch;
};

// Of a packed sequence of `length` rows, which end before row `end` of the tensor.
OPBUILD_DEVICE Place packed_place(int row, int head, int length, int end) {
  return {kPackedRows - length + row, head, end};
}

OPBUILD_DEVICE void load_box(uint32_t to, const CUtensorMap& map, uint32_t barrier, int column,
                             Place from) {
  PACKED ? tma_load(to, map, barrier, column, from.row, from.head, from.batch, kPackedRows)
         : tma_load(to, map, barrier, column, from.row, from.head, from.batch);
}

OPBUILD_DEVICE void prefetch_box(const CUtensorMap& map, int column, Place from) {
  PACKED ? tma_prefetch_l2(map, column, from.row, from.head, from.batch, kPackedRows)
         : tma_prefetch_l2(map, column, from.row, from.head, from.batch);
}

OPBUILD_DEVICE void store_box(const CUtensorMap& map, uint32_t from, int column, Place to) {
  PACKED ? tma_store(map, from, column, to.row, to.head, to.batch, kPackedRows)
         : tma_store(map, from, column, to.row, to.head, to.batch);
}

}  // namespace tensor_maps
