// Packed sequences, whose lengths only the GPU knows. A small kernel first lists their tiles of
// queries, longest keys first, so that the last tasks to be dealt are short ones.
#pragma once

#include <opbuild/device/dependent.cuh>

#include "layout.cuh"

namespace hopper {

// The list has one of these for each tile. A sequence's are adjacent and equal.
struct alignas(16) Sequence {
  Span queries, keys;
  int batch;
  int first_tile;
};

struct TileList {
  int count;
  Sequence tiles[1];
};

#if PACKED
// Clamped, so that no offsets can make the attention kernel leave its tensors.
DEVICE Span span_of(const int* offsets, int batch, int total) {
  const int start = min(max(offsets[batch], 0), total);
  const int end = min(max(offsets[batch + 1], start), total);
  return {end, end - start};
}

constexpr int kListThreads = 256;
extern "C" __device__ const int kTableThreads = kListThreads;
extern "C" __device__ const int kListedTileBytes = sizeof(Sequence);

// One block. It sorts by counting, into four classes of length for each power of two.
__global__ void __launch_bounds__(kListThreads)
    list_tiles(const int* query_offsets, const int* key_offsets, TileList* list, int capacity,
               int sequences, int query_count, int key_count) {
  constexpr int kClasses = 128;
  __shared__ int counts[kClasses];
  const auto each_sequence = [&](auto visit) {
    for (int batch = threadIdx.x; batch < sequences; batch += kListThreads) {
      const Span queries = span_of(query_offsets, batch, query_count);
      const Span keys = span_of(key_offsets, batch, key_count);
      const int size = (__float_as_int(keys.length + 1.f) - __float_as_int(1.f)) >> 21;
      const int tiles = (queries.length + kRows - 1) / kRows;
      visit(Sequence{queries, keys, batch, atomicAdd(&counts[kClasses - 1 - size], tiles)}, tiles);
    }
    __syncthreads();
  };
  if (threadIdx.x < kClasses) counts[threadIdx.x] = 0;
  __syncthreads();
  await_inputs();
  each_sequence([](const Sequence&, int) {});
  if (threadIdx.x < 32) {
    int before = 0;
#pragma unroll
    for (int first = 0; first < kClasses; first += 32) {
      const int count = counts[first + lane()];
      int through = count;
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        const int other = __shfl_up_sync(~0u, through, step);
        if (lane() >= step) through += other;
      }
      counts[first + lane()] = before + through - count;
      before += __shfl_sync(~0u, through, 31);
    }
    if (lane() == 0) list->count = uint32_t(before) <= capacity ? before : 0;
  }
  __syncthreads();
  each_sequence([&](const Sequence& sequence, int tiles) {
#pragma unroll 1
    for (uint32_t tile = sequence.first_tile; tiles-- && tile < capacity; ++tile) {
      (&list->tiles[0])[tile] = sequence;
    }
  });
}
#endif

}  // namespace hopper
