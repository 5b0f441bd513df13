// Activations, GEGLU, bias with residual add, nearest upsampling and timestep waves.
//
// Layout: contiguous rows (an image's row is one pixel's channels). Tiling: one 16-byte pack a
// thread, or one element when the row's width does not divide. Bound: memory.
#pragma once

#include "element.cuh"

namespace spatial {

struct Division {
  int64_t quotient;
  int remainder;
};

// 64-bit division costs several times more, and only enormous tensors need it.
__device__ inline Division divide(int64_t a, int b) {
  const int64_t quotient = a >> 32 ? a / b : static_cast<uint32_t>(a) / static_cast<uint32_t>(b);
  return {quotient, static_cast<int>(a - quotient * b)};
}

constexpr int kRowThreads = 256;

// Runs `body.at<V>(row, column, width)` for every pack of V elements of a [rows, width] matrix.
template <class Body, int V>
__global__ void __launch_bounds__(kRowThreads) rows_kernel(const Body body, int64_t count, int width) {
  const int64_t index = (int64_t{blockIdx.x} * kRowThreads + threadIdx.x) * V;
  const auto [row, column] = divide(index, width);
  await_inputs();
  if (index < count) body.template at<V>(row, column, width);
}

struct Activate {
  const Element* x;
  Element* out;
  int activation;

  template <int V>
  __device__ void at(int64_t row, int column, int width) const {
    float values[V];
    if (activation == kGeglu) {
      const Element* from = x + 2 * row * width + column;
      const Vec<V> value = Vec<V>::load(from), gate = Vec<V>::load(from + width);
#pragma unroll
      for (int j = 0; j < V; ++j) values[j] = value[j] * gelu(gate[j]);
    } else {
      const Vec<V> value = Vec<V>::load(x + row * width + column);
#pragma unroll
      for (int j = 0; j < V; ++j) values[j] = activate(value[j], activation);
    }
    Vec<V>::round(values).store(out + row * width + column);
  }
};

struct BiasAdd {
  const Element *x, *bias, *residual, *residual_bias;
  Element* out;

  template <int V>
  __device__ void at(int64_t row, int column, int width) const {
    const int64_t index = row * width + column;
    const Vec<V> a = Vec<V>::load(x + index), b = Vec<V>::load_or_zero(bias, column);
    const Vec<V> c = Vec<V>::load_or_zero(residual, index), d = Vec<V>::load_or_zero(residual_bias, column);
    float values[V];
#pragma unroll
    for (int j = 0; j < V; ++j) values[j] = (a[j] + b[j]) + (c[j] + d[j]);
    Vec<V>::round(values).store(out + index);
  }
};

struct Upsample {
  const Element* x;
  Element* out;
  int height, width, out_height, out_width;
  float height_ratio, width_ratio;  // In float, so that the same pixels are picked as by torch.

  template <int V>
  __device__ void at(int64_t pixel, int channel, int channels) const {
    const auto [line, column] = divide(pixel, out_width);
    const auto [image, row] = divide(line, out_height);
    const int from_row = min(static_cast<int>(row * height_ratio), height - 1);
    const int from_column = min(static_cast<int>(column * width_ratio), width - 1);
    const int64_t from = (image * height + from_row) * width + from_column;
    Vec<V>::load(x + from * channels + channel).store(out + pixel * channels + channel);
  }
};

// Rounds step by step as diffusers does: at timestep 999, one last place of a frequency shows.
struct Waves {
  const float* timesteps;
  int64_t stride;
  float* out;
  bool cos_first;
  float steps, scale;

  template <int V>
  __device__ void at(int64_t row, int column, int half) const {
    const float frequency = expf(-9.210340371976184f * column * (1.f / steps));
    float* const to = out + 2 * row * half + column;
    sincosf(scale * (timesteps[row * stride] * frequency), to + (cos_first ? half : 0), to + (cos_first ? 0 : half));
  }
};

}  // namespace spatial
