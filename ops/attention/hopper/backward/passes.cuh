// The two small kernels around the main one. Memory's bandwidth bounds both.
#pragma once

#include <opbuild/device/dependent.cuh>

#include "statistics.cuh"
#include "work.cuh"

namespace backward {

constexpr int kPassThreads = 4 * kRows;
constexpr int kChunks = kWidth / 8;  // Of 16 bytes, in a row.
using Chunk = Pack<Element, 8>;

// A tensor of [batch, head, row, column].
struct Rows {
  Element* data;
  int64_t batch, head, row;
  int columns;

  // `end` and `length` are the sequence's, in queries or in keys.
  DEVICE Element* at(int index, int end, int length, int in_head, int in_row) const {
    return data + (kPacked ? (end - length) * row : index * batch) + in_head * head + in_row * row;
  }
  DEVICE Element* query(const Sequence& s, int in_head, int in_row) const {
    return at(s.index, s.q_end, s.q_len, in_head, in_row);
  }
  DEVICE Element* key(const Sequence& s, int in_head, int in_row) const {
    return at(s.index, s.k_end, s.kv_len, in_head, in_row);
  }
};

struct Preparation {
  Work work;
  Rows out, d_out;
  const float* lse;
  const float* d_lse;
  float* delta;
  char* statistics;
  float4* sums;
  uint32_t* visible;
  int* taken;
  const MaskElement* mask;
  int64_t mask_strides[3];
  float scale;
  int tile_blocks;  // Of the grid. The rest pack the mask, a block of keys each.
};

DEVICE void pack_mask(const Preparation& p, int number) {
  const int blocks = (p.work.kv_len + kKeys - 1) / kKeys;
  const int key = number % blocks * kKeys + threadIdx.x;
  int batch = number / blocks;
  const int head = p.work.kv_heads.peel(batch);
  if (threadIdx.x >= kKeys) return;
  bool seen = false;
  if (key < p.work.kv_len) {
    const float x = float(
        p.mask[batch * p.mask_strides[0] + head * p.mask_strides[1] + key * p.mask_strides[2]]);
    seen = x != (kBiased ? -INFINITY : 0.f);
  }
  const uint32_t word = __ballot_sync(~0u, seen);
  if (lane() == 0) p.visible[int64_t{number} * (kKeys / 32) + threadIdx.x / 32] = word;
}

// Leaves each tile's lse and delta where one copy fetches them, and clears what is added to.
__global__ void __launch_bounds__(kPassThreads)
    prepare_kernel(const __grid_constant__ Preparation p) {
  await_inputs();
  if (kMasked && blockIdx.x >= p.tile_blocks) return pack_mask(p, blockIdx.x - p.tile_blocks);
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.taken = 0;
  const auto [sequence, head, first_row, number] = QueryTile::of_block(p.work, blockIdx.x);
  if (first_row >= sequence.q_len) return;

  const int row = first_row + threadIdx.x / 4, quarter = threadIdx.x % 4;
  const bool present = row < sequence.q_len;
  const int64_t at =
      int64_t{kPacked ? head : sequence.index * p.work.heads.value + head} * p.work.q_len +
      (kPacked ? sequence.q_end - sequence.q_len : 0) + row;
  float delta = 0.f, lse = -INFINITY;
  if (present) {
    Chunk out[(kChunks + 3) / 4] = {}, d_out[(kChunks + 3) / 4] = {};
#pragma unroll
    for (int i = 0; i < (kChunks + 3) / 4; ++i) {
      if (32 * i + 8 * quarter >= p.out.columns) break;
      out[i] = Chunk::load(p.out.query(sequence, head, row) + 32 * i + 8 * quarter);
      d_out[i] = Chunk::load(p.d_out.query(sequence, head, row) + 32 * i + 8 * quarter);
    }
    lse = p.lse[at];
    if (p.d_lse && quarter == 0) delta = -p.d_lse[at];
#pragma unroll
    for (int i = 0; i < (kChunks + 3) / 4 * 8; ++i)
      delta += out[i / 8][i % 8] * d_out[i / 8][i % 8];
  }
  delta = warp_sum(delta, 4);
  if (quarter == 0) {
    leave_statistics(p.statistics + int64_t{number} * kStatisticsBytes, threadIdx.x / 4, lse, delta,
                     p.scale);
    if (present && p.delta) p.delta[at] = delta;
  }
  if constexpr (!kOwned) {
    for (int i = threadIdx.x; i < kTileVectors; i += kPassThreads) {
      p.sums[int64_t{number} * kTileVectors + i] = {};
    }
  }
}

struct Finish {
  Work work;
  Rows dq, dk, dv;
  const float4* sums;
  const float* partials;
  float scale;
  int tile_blocks;  // Of the grid. The rest add up partials, kPartialRows keys each.
};
constexpr int kPartialRows = 16;

DEVICE void round_sums(const Finish& p, int block) {
  const auto [sequence, head, first_row, number] = QueryTile::of_block(p.work, block);
  // Four lanes of the main kernel held 8 columns of two rows.
#pragma unroll
  for (int first = 0; first < 32 * kChunks; first += kPassThreads) {
    const int i = first + threadIdx.x, chunk = i % kChunks, quad = i / kChunks;
    const int row = first_row + quad / 8 * 16 + quad % 8;
    if (quad >= 32 || row >= sequence.q_len || 8 * chunk >= p.dq.columns) continue;
    const float4* from = p.sums + int64_t{number} * kTileVectors + quad / 8 * kWarpVectors +
                         32 * chunk + quad % 8 * 4;
    float upper[8], lower[8];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float4 x = from[j];
      upper[2 * j] = x.x * p.scale, upper[2 * j + 1] = x.y * p.scale;
      lower[2 * j] = x.z * p.scale, lower[2 * j + 1] = x.w * p.scale;
    }
    Element* to = p.dq.query(sequence, head, row) + 8 * chunk;
    Chunk::round(upper).store(to);
    if (row + 8 < sequence.q_len) Chunk::round(lower).store(to + 8 * p.dq.row);
  }
}

DEVICE void add_partials(const Finish& p, int number) {
  const Work& w = p.work;
  const int first_key = number % (kKeys / kPartialRows) * kPartialRows;
  number /= kKeys / kPartialRows;
  const int ordinal = w.unit_blocks.peel(number);
  const Unit unit = Unit::numbered(w, w.whole_units + number);
  if (ordinal >= unit.blocks) return;
  const float* partials =
      p.partials +
      (int64_t{number} * w.parts.value * w.unit_blocks.value + ordinal) * kPartialFloats;
  constexpr int kQuads = kWidth / 4;
  for (int i = threadIdx.x; i < 2 * kPartialRows * kQuads; i += kPassThreads) {
    const int column = i % kQuads * 4, key = first_key + i / kQuads % kPartialRows;
    const int of_values = i / (kQuads * kPartialRows);
    const int row = (unit.first_block + ordinal * unit.block_stride) * kKeys + key;
    const Rows& to = of_values ? p.dv : p.dk;
    if (row >= unit.sequence.kv_len || column >= to.columns) continue;
    const float* from = partials + (of_values * kKeys + key) * kWidth + column;
    float sum[4] = {};
#pragma unroll 8
    for (int part = 0; part < w.parts.value; ++part) {
      const auto x =
          Pack<float, 4>::load(from + int64_t{part} * w.unit_blocks.value * kPartialFloats);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[j] += x[j];
    }
    Pack<Element, 4>::round(sum).store(to.key(unit.sequence, unit.kv_head, row) + column);
  }
}

// Rounds what the main kernel left in fp32, starting from what is likeliest to be still in L2.
__global__ void __launch_bounds__(kPassThreads) finish_kernel(const __grid_constant__ Finish p) {
  await_inputs();
  const int block = gridDim.x - 1 - blockIdx.x;
  if (!kOwned && block < p.tile_blocks) return round_sums(p, block);
  add_partials(p, block - p.tile_blocks);
}

}  // namespace backward
