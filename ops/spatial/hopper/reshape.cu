// Small kernels for the convolutions that do not fit the GEMM kernel's tiles as they are, and the
// sum that ends a GEMM whose k was split.
//
// Layout: images are [N, C, H, W] over channels-last memory. Tiling: a thread for each of `count`
// packs of the result. Bound: memory.
#include "../cuda/element.cuh"

namespace spatial {

struct Place {
  int64_t row;
  int column;
};

// 64-bit division costs several times more, and only enormous tensors need it.
__device__ inline Place place_of(int64_t index, int width) {
  const int64_t row = index >> 32 ? index / width : static_cast<uint32_t>(index) / static_cast<uint32_t>(width);
  return {row, static_cast<int>(index - row * width)};
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// An image of any strides.
struct Source {
  int height, width;
  int64_t strides[4];

  __device__ const Element* at(const Element* x, int64_t pixel) const {
    const auto [line, column] = place_of(pixel, width);
    const auto [image, row] = place_of(line, height);
    return x + image * strides[0] + row * strides[2] + column * strides[3];
  }
};

__global__ void add_splits(const float* partial_sums, Element* out, int64_t count, int splits) {
  const int64_t index = thread_index();
  await_inputs();
  if (index >= count) return;
  float total[4] = {};
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    const float4 part = reinterpret_cast<const float4*>(partial_sums)[split * count + index];
    total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
  }
  Vec<4>::round(total).store(out + 4 * index);
}

// After doubling an image, a 3x3 window covers only 2x2 distinct pixels, so the taps that meet the
// same pixel add up: [n, 3, 3, channel] becomes [corner, n, 2, 2, channel].
__global__ void fold_taps(const Element* weight, Element* folded, int64_t count, int64_t outputs, int channels) {
  const int64_t index = thread_index();
  const auto [n, channel] = place_of(index * kWide, channels);
  await_inputs();
  if (index >= count) return;
  Vec<kWide> taps[9];
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) taps[tap] = Vec<kWide>::load(weight + (n * 9 + tap) * channels + channel);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int corner = i / 4, pixel = i % 4;
    float total[kWide] = {};
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) {
      const int down = (corner / 2 + tap / 3 + 1) / 2 - corner / 2;
      const int across = (corner % 2 + tap % 3 + 1) / 2 - corner % 2;
      if (2 * down + across != pixel) continue;
#pragma unroll
      for (int j = 0; j < kWide; ++j) total[j] += taps[tap][j];
    }
    Vec<kWide>::round(total).store(folded + ((corner * outputs + n) * 4 + pixel) * channels + channel);
  }
}

// Copies an image of any strides to a channels-last one, cut or filled with zeros to its size.
template <int V>
__global__ void refit(const Element* x, Element* out, int64_t count, Source source, int64_t pixels, int channels,
                      int out_channels) {
  const int64_t index = thread_index();
  const auto [pixel, channel] = place_of(index * V, out_channels);
  const Element* const from = source.at(x, pixel);
  await_inputs();
  if (index >= count) return;
  float values[V];
#pragma unroll
  for (int j = 0; j < V; ++j) {
    const bool inside = pixel < pixels && channel + j < channels;
    values[j] = inside ? static_cast<float>(from[(channel + j) * source.strides[1]]) : 0.f;
  }
  Vec<V>::round(values).store(out + index * V);
}

// A 3x3 convolution with few outputs is a 1x1 one with nine times as many, [output, tap], followed
// by this sum over neighbours. The wide input is then read once, and not nine times.
__global__ void add_taps(const Element* taps, const Element* bias, Element* out, int64_t count, int height, int width,
                         int tap_channels, int outputs) {
  const int64_t index = thread_index();
  const auto [pixel, output] = place_of(index, outputs);
  const auto [line, column] = place_of(pixel, width);
  const int row = place_of(line, height).column;
  await_inputs();
  if (index >= count) return;
  float total = Vec<1>::load_or_zero(bias, output)[0];
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) {
    const int down = tap / 3 - 1, across = tap % 3 - 1;
    const bool inside = row + down >= 0 && row + down < height && column + across >= 0 && column + across < width;
    const int64_t neighbour = pixel + down * width + across;
    total += Vec<1>::load_or_zero(inside ? taps : nullptr, neighbour * tap_channels + 9 * output + tap)[0];
  }
  Vec<1>::round({total}).store(out + index);
}

// A 1x1 convolution of a few channels in any strides, as a VAE has on either side of its latents.
__global__ void mix(const Element* x, const Element* weight, const Element* bias, Element* out, int64_t count,
                    Source source, int channels, int outputs) {
  const int64_t index = thread_index();
  const auto [pixel, output] = place_of(index, outputs);
  const Element* const from = source.at(x, pixel);
  await_inputs();
  if (index >= count) return;
  float total = Vec<1>::load_or_zero(bias, output)[0];
#pragma unroll 4
  for (int c = 0; c < channels; ++c) {
    total += static_cast<float>(from[c * source.strides[1]]) * static_cast<float>(weight[output * channels + c]);
  }
  Vec<1>::round({total}).store(out + index);
}

}  // namespace spatial
