// Channels-last GroupNorm, with the adds before it and the SiLU after it.
//
// Layout: [image, pixel, channel]. The channels may lie in two tensors, which saves a concatenation.
// Tiling: a block takes a slab (a few whole groups) of a chunk of one image's pixels; a thread keeps
// one column of V channels. A column meets at most two groups.
// Bound: memory. A tensor that fits L2 takes one launch, in which a cluster of blocks adds up its
// sums through shared memory and most of the data waits in registers. A larger one takes two.
//
// Sums are taken around a pivot, the median of three of the group's values, so a large mean costs
// no precision and the sums of different blocks simply add.
#pragma once

#include "element.cuh"

namespace spatial::group_norm {

constexpr int kThreads = 256;
constexpr int kHeld = 12;  // Packs that a thread loads at once.
constexpr int kMaxSlabGroups = 128;

enum class Pass { kWhole, kSums, kApply };

struct Norm {
  const Element *head, *tail, *weight, *bias, *input_bias, *shift;
  Element* out;
  float2* partial_sums;  // [image, group, chunk], between two passes
  int shift_stride, pixels, channels, head_channels, slab_groups, chunk_pixels, rows;
  Divisor group_size, slabs, chunks, columns;
  float eps, share;  // The second is one value's share of its group.
  bool silu;
};

struct Column {
  const Element* first;
  int64_t stride;
};

__device__ Column column_of(const Norm& p, int64_t image, int channel) {
  const bool in_head = channel < p.head_channels;
  const int64_t stride = in_head ? p.head_channels : p.channels - p.head_channels;
  const Element* base = in_head ? p.head + channel : p.tail + (channel - p.head_channels);
  return {base + image * p.pixels * stride, stride};
}

__device__ float pivot_of(const Norm& p, int64_t image, int group) {
  float samples[3];
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const int channel = group * p.group_size + i * p.group_size / 3;
    const Column column = column_of(p, image, channel);
    samples[i] = Vec<1>::load(column.first + p.pixels / 7 * (2 * i + 1) * column.stride)[0] +
                 Vec<1>::load_or_zero(p.input_bias, channel)[0] +
                 Vec<1>::load_or_zero(p.shift, image * p.shift_stride + channel)[0];
  }
  return fmaxf(fminf(samples[0], samples[1]), fminf(fmaxf(samples[0], samples[1]), samples[2]));
}

// Adds `mine` of every block of the cluster, for the threads that ask.
__device__ float2 cluster_sum(const float2* mine, int blocks, bool wanted) {
  float2 total = {0.f, 0.f};
#if __CUDA_ARCH__ >= 900
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  // Only shared memory is published, which spares a fence across the whole GPU.
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;"
      "barrier.cluster.wait;" ::
          : "memory");
#else
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
  float2 parts[8] = {};
#pragma unroll
  for (int rank = 0; rank < 8; ++rank) {
    if (wanted && rank < blocks) parts[rank] = *static_cast<float2*>(__cluster_map_shared_rank(mine, rank));
  }
#pragma unroll
  for (const float2& part : parts) total.x += part.x, total.y += part.y;
#endif
  return total;
}

// A block's shared memory must outlive its neighbours' reads, so it leaves when all are done.
__device__ void done_with_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

__device__ void leave_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

template <int V, Pass kPass>
__device__ __forceinline__ void run(const Norm& p) {
  __shared__ float2 thread_sums[2][kThreads];  // For a column's first group, and its second.
  __shared__ float2 group_sums[kMaxSlabGroups], moments[kMaxSlabGroups];
  __shared__ float pivots[kMaxSlabGroups];

  // The second pass runs backwards, to start on what the first left in L2.
  int block = kPass == Pass::kApply ? gridDim.x - 1 - blockIdx.x : blockIdx.x, chunk, slab;
  if constexpr (kPass == Pass::kWhole) {
    chunk = p.chunks.peel(block), slab = p.slabs.peel(block);  // A cluster's blocks are neighbours.
  } else {
    slab = p.slabs.peel(block), chunk = p.chunks.peel(block);
  }
  const int64_t image = block;
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
  const int columns = p.columns, rows = p.rows;
  int row = thread;
  const int in_slab = p.columns.peel(row) * V;
  const int channel = slab * p.slab_groups * p.group_size + in_slab;
  const int group = p.group_size.quotient(in_slab);
  const int in_first_group = (group + 1) * p.group_size - in_slab;
  const int next_group = in_first_group < V ? group + 1 : group;
  const int end = min(p.pixels, (chunk + 1) * p.chunk_pixels);
  const int begin = row < rows ? chunk * p.chunk_pixels + row : end;
  const int batch = rows * kHeld;
  const Column column = column_of(p, image, channel);
  float2* const partial_sums = p.partial_sums + (image * p.slabs + slab) * p.slab_groups * p.chunks;

  if (thread < columns) {
    if (p.weight) prefetch_to_l2(p.weight + channel);
    if (p.bias) prefetch_to_l2(p.bias + channel);
    if (p.input_bias) prefetch_to_l2(p.input_bias + channel);
  }
  await_inputs();

  Vec<V> held[kHeld];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * rows < end) held[i] = Vec<V>::load(column.first + (first + i * rows) * column.stride);
    }
  };
  int first = begin;
  if (kPass == Pass::kApply && begin < end) first += (end - 1 - begin) / batch * batch;
  load(first);

  const Vec<V> input_bias = Vec<V>::load_or_zero(p.input_bias, channel);
  const Vec<V> shift = Vec<V>::load_or_zero(p.shift, image * p.shift_stride + channel);
  if (thread < p.slab_groups) pivots[thread] = pivot_of(p, image, slab * p.slab_groups + thread);
  float offset[V];
#pragma unroll
  for (int j = 0; j < V; ++j) offset[j] = input_bias[j] + shift[j];

  if constexpr (kPass != Pass::kApply) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < V; ++j) offset[j] -= pivots[j < in_first_group ? group : next_group];
    float sums[V] = {}, squares[V] = {};
    while (true) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (first + i * rows >= end) break;
#pragma unroll
        for (int j = 0; j < V; ++j) {
          const float value = held[i][j] + offset[j];
          sums[j] += value;
          squares[j] += value * value;
        }
      }
      if (first + batch >= end) break;
      load(first += batch);
    }
    float2 low = {0.f, 0.f}, high = {0.f, 0.f};
#pragma unroll
    for (int j = 0; j < V; ++j) {
      if (j < in_first_group) low.x += sums[j], low.y += squares[j];
      else high.x += sums[j], high.y += squares[j];
    }
    thread_sums[0][thread] = low;
    thread_sums[1][thread] = high;
    __syncthreads();
  }

  for (int g = warp; g < p.slab_groups; g += kThreads / 32) {
    float2 total = {0.f, 0.f};
    if constexpr (kPass == Pass::kApply) {
#pragma unroll 4
      for (int c = lane; c < p.chunks; c += 32) {
        const float2 part = partial_sums[g * p.chunks + c];
        total.x += part.x, total.y += part.y;
      }
    } else {
      for (int c = g * p.group_size / V; c * V < (g + 1) * p.group_size; ++c) {
        const float2* sums = thread_sums[c * V < g * p.group_size] + c;
#pragma unroll 4
        for (int r = lane; r < rows; r += 32) total.x += sums[r * columns].x, total.y += sums[r * columns].y;
      }
    }
    total = {warp_sum(total.x), warp_sum(total.y)};
    if (lane == 0) (kPass == Pass::kSums ? partial_sums[g * p.chunks + chunk] : group_sums[g]) = total;
  }
  if constexpr (kPass == Pass::kSums) return;

  const Vec<V> weight = Vec<V>::load_or_zero(p.weight, channel);
  const Vec<V> bias = Vec<V>::load_or_zero(p.bias, channel);
  const bool clustered = kPass == Pass::kWhole && p.chunks > 1;
  float2 total;
  if (clustered) {
    total = cluster_sum(group_sums + thread % kMaxSlabGroups, p.chunks, thread < p.slab_groups);
  } else {
    __syncthreads();
    if (thread < p.slab_groups) total = group_sums[thread];
  }
  if (thread < p.slab_groups) {
    const float mean = total.x * p.share, variance = total.y * p.share - mean * mean;
    moments[thread] = {mean, rsqrtf((variance < 0.f ? 0.f : variance) + p.eps)};
  }
  __syncthreads();
  if (clustered) done_with_cluster();

  // The pivot comes off first: folded into the bias, a large mean would be rounded after it is scaled.
  float scale[V], rest[V];
#pragma unroll
  for (int j = 0; j < V; ++j) {
    const int g = j < in_first_group ? group : next_group;
    if constexpr (kPass == Pass::kApply) offset[j] -= pivots[g];
    scale[j] = moments[g].y * (p.weight ? weight[j] : 1.f);
    rest[j] = bias[j] - moments[g].x * scale[j];
  }
  Element* const out = p.out + image * p.pixels * p.channels + channel;
  while (true) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * rows >= end) break;
      float values[V];
#pragma unroll
      for (int j = 0; j < V; ++j) values[j] = (held[i][j] + offset[j]) * scale[j] + rest[j];
      if (p.silu) {
#pragma unroll
        for (float& value : values) value = swish(value);
      }
      Vec<V>::round(values).store(out + static_cast<int64_t>(first + i * rows) * p.channels);
    }
    if (first == begin) break;
    load(first -= batch);
  }
  if (clustered) leave_cluster();
}

constexpr int kPack = PART == 3 ? 1 : kWide;

#if PART != 2
__global__ void __launch_bounds__(kThreads, 2) group_norm_kernel(const Norm p) { run<kPack, Pass::kWhole>(p); }
#endif
#if PART != 1
__global__ void __launch_bounds__(kThreads, 2) group_norm_sums(const Norm p) { run<kPack, Pass::kSums>(p); }
__global__ void __launch_bounds__(kThreads, 2) group_norm_apply(const Norm p) { run<kPack, Pass::kApply>(p); }
#endif

}  // namespace spatial::group_norm
