// Row copies on the GPU, bound by memory bandwidth. blockIdx.y picks the copy. Consecutive threads
// write consecutive units of the destination; a unit is as wide as the addresses allow.
#pragma once

#include "rows.h"

namespace opbuild::workspace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;

// Blocks for a grid-stride loop over this many items.
inline unsigned blocks_for(int64_t items, int64_t per_block = kThreads) {
  const int64_t blocks = (items + per_block - 1) / per_block;
  return static_cast<unsigned>(blocks < kMaxBlocks ? blocks : kMaxBlocks);
}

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

inline void run(const Copies& copies) {
  uint64_t bits = 0;
  int64_t most = 0;
  for (int i = 0; i < copies.count; ++i) {
    const Copy& copy = copies.items[i];
    bits |= copy.from.address_bits() | copy.to.address_bits() | copy.read | copy.written;
    if (copy.rows() * copy.written > most) most = copy.rows() * copy.written;
  }
  if (most == 0) return;
  const auto launch = [&](auto unit) {
    const dim3 grid(blocks_for(most / sizeof unit), copies.count);
    copy_rows<decltype(unit)><<<grid, kThreads, 0, current_stream()>>>(copies);
  };
  if (bits % 16 == 0) launch(uint4{});
  else if (bits % 4 == 0) launch(uint32_t{});
  else if (bits % 2 == 0) launch(uint16_t{});
  else launch(uint8_t{});
}

}  // namespace opbuild::workspace
