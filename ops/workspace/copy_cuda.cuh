// Row copies on the GPU, bound by memory bandwidth. blockIdx.y picks the copy. Consecutive threads
// write consecutive units of the destination; a unit is as wide as the addresses allow.
#pragma once

#include "rows.h"

namespace opbuild::workspace {

constexpr int kThreads = 256;

template <class Unit>
__global__ void __launch_bounds__(kThreads) copy_rows(const __grid_constant__ Copies copies) {
  const Copy& copy = copies.items[blockIdx.y];
  const int64_t first = copies.place.first_row();
  if (first < 0) return;
  const uint64_t read = copy.read / sizeof(Unit), written = copy.written / sizeof(Unit);
  const uint64_t tokens = copy.tokens, heads = copy.heads, total = copy.rows() * written;
  for (uint64_t i = uint64_t{blockIdx.x} * kThreads + threadIdx.x; i < total;
       i += uint64_t{gridDim.x} * kThreads) {
    const uint64_t row = i / written, column = i - row * written;
    const uint64_t sequence = row / tokens, t = row - sequence * tokens;
    const uint64_t b = sequence / heads, h = sequence - b * heads;
    Unit unit{};
    if (column < read) unit = reinterpret_cast<const Unit*>(copy.from.at(b, h, t))[column];
    reinterpret_cast<Unit*>(copy.to.at(b, h, first + t))[column] = unit;
  }
}

}  // namespace opbuild::workspace
