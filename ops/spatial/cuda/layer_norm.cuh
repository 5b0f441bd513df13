// LayerNorm over the last dimension, with the residual add before it.
//
// Layout: contiguous rows. Tiling: a power-of-two share of a block keeps one row in registers, so a
// row of 320 leaves no lane idle. Rows that are too wide for that, or ragged, are read three times.
// Bound: memory, and latency when there are few rows. The variance is taken around the mean.
//
// A large mean is rounded as it is summed, so what the centred values add up to, the drift, comes off too.
#pragma once

#include "element.cuh"

namespace spatial::layer_norm {

constexpr int kThreads = 128;
constexpr int kHeld = 5;  // Packs in one thread.

struct Rows {
  const Element *x, *residual, *weight, *bias;
  Element *sum, *out;
  int64_t count;
  int width, lane_bits;  // A row has 2^lane_bits threads.
  float eps, share;      // The second is 1 / width.
};

// Over `lanes` neighbouring threads, which may span the block's warps.
__device__ float row_sum(float value, int lanes, float* across_warps) {
  value = warp_sum(value, min(lanes, 32));
  if (lanes <= 32) return value;
  if (threadIdx.x % 32 == 0) across_warps[threadIdx.x / 32] = value;
  __syncthreads();
  const float* mine = across_warps + (threadIdx.x & -lanes) / 32;
  return lanes == 64 ? mine[0] + mine[1] : mine[0] + mine[1] + mine[2] + mine[3];
}

__device__ float scale_of(float squares, float drift, const Rows& p) {
  const float variance = squares * p.share - drift * drift;
  return rsqrtf((variance < 0.f ? 0.f : variance) + p.eps);
}

// The sum is rounded before it is normalised, as it is when the two are separate operations.
template <int V>
__device__ Vec<V> add(const Vec<V>& a, const Vec<V>& b) {
  float values[V];
#pragma unroll
  for (int j = 0; j < V; ++j) values[j] = a[j] + b[j];
  return Vec<V>::round(values);
}

__global__ void __launch_bounds__(kThreads) layer_norm_kernel(const Rows p) {
  using Wide = Vec<kWide>;
  __shared__ float across_warps[3][kThreads / 32];
  const int lanes = 1 << p.lane_bits;
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> p.lane_bits;
  const int first = (threadIdx.x & (lanes - 1)) * kWide, step = lanes * kWide;
  const int end = row < p.count ? p.width : 0;
  const int64_t base = row * p.width;
  if (blockIdx.x == 0) {
    for (int at = threadIdx.x * kWide; at < p.width; at += kThreads * kWide) {
      if (p.weight) prefetch_to_l2(p.weight + at);
      if (p.bias) prefetch_to_l2(p.bias + at);
    }
  }
  await_inputs();

  Wide x[kHeld] = {}, residual[kHeld] = {};
#pragma unroll
  for (int i = 0, at = first; i < kHeld; ++i, at += step) {
    if (at < end) x[i] = Wide::load(p.x + base + at), residual[i] = Wide::load_or_zero(p.residual, base + at);
  }
  Wide weight[kHeld], bias[kHeld];
#pragma unroll
  for (int i = 0, at = first; i < kHeld; ++i, at += step) {
    if (at < end) weight[i] = Wide::load_or_zero(p.weight, at), bias[i] = Wide::load_or_zero(p.bias, at);
  }
  float total = 0.f;
#pragma unroll
  for (int i = 0, at = first; i < kHeld; ++i, at += step) {
    if (p.residual && at < end) (x[i] = add(x[i], residual[i])).store(p.sum + base + at);
#pragma unroll
    for (int j = 0; j < kWide; ++j) total += x[i][j];
  }
  const float mean = row_sum(total, lanes, across_warps[0]) / p.width;
  float squares = 0.f, drift = 0.f;
#pragma unroll
  for (int i = 0, at = first; i < kHeld; ++i, at += step) {
    if (at >= end) break;
#pragma unroll
    for (int j = 0; j < kWide; ++j) squares += (x[i][j] - mean) * (x[i][j] - mean), drift += x[i][j] - mean;
  }
  // 16-bit values that lie close together add up exactly in a row that is this short.
  drift = sizeof(Element) == 4 ? row_sum(drift, lanes, across_warps[2]) / p.width : 0.f;
  const float scale = scale_of(row_sum(squares, lanes, across_warps[1]), drift, p);
#pragma unroll
  for (int i = 0, at = first; i < kHeld; ++i, at += step) {
    if (at >= end) break;
    float values[kWide];
#pragma unroll
    for (int j = 0; j < kWide; ++j) {
      values[j] = (x[i][j] - mean - drift) * scale * (p.weight ? weight[i][j] : 1.f) + bias[i][j];
    }
    Wide::round(values).store(p.out + base + at);
  }
}

__global__ void __launch_bounds__(kThreads) any_layer_norm_kernel(const Rows p) {
  using One = Vec<1>;
  __shared__ float across_warps[3][kThreads / 32];
  const int64_t base = int64_t{blockIdx.x} * p.width;
  const auto read = [&](int at) { return add(One::load(p.x + base + at), One::load_or_zero(p.residual, base + at)); };
  await_inputs();
  float total = 0.f, squares = 0.f, drift = 0.f;
  for (int at = threadIdx.x; at < p.width; at += kThreads) total += read(at)[0];
  const float mean = row_sum(total, kThreads, across_warps[0]) / p.width;
  for (int at = threadIdx.x; at < p.width; at += kThreads) {
    const float centred = read(at)[0] - mean;
    squares += centred * centred, drift += centred;
  }
  drift = row_sum(drift, kThreads, across_warps[2]) / p.width;
  const float scale = scale_of(row_sum(squares, kThreads, across_warps[1]), drift, p);
  for (int at = threadIdx.x; at < p.width; at += kThreads) {
    const One x = read(at);
    if (p.residual) x.store(p.sum + base + at);
    const float weight = p.weight ? One::load(p.weight + at)[0] : 1.f;
    One::round({(x[0] - mean - drift) * scale * weight + One::load_or_zero(p.bias, at)[0]}).store(p.out + base + at);
  }
}

}  // namespace spatial::layer_norm
