// Small kernels for the convolutions that do not fit the GEMM kernel's tiles as they are.
//
// Layout: images are [N, C, H, W] over channels-last memory. Tiling: rows.cuh's. Bound: memory.
#include "../cuda/rows.cuh"

namespace spatial {
namespace {

// After doubling an image, a 3x3 window covers only 2x2 distinct pixels, so the taps that meet the
// same pixel add up: [n, 3, 3, channel] becomes [corner, n, 2, 2, channel].
struct FoldTaps {
  const Element* weight;
  Element* folded;
  int64_t outputs;

  template <int V>
  __device__ void at(int64_t n, int channel, int channels) const {
    Vec<V> taps[9];
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) taps[tap] = Vec<V>::load(weight + (n * 9 + tap) * channels + channel);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int corner = i / 4, pixel = i % 4;
      float total[V] = {};
#pragma unroll
      for (int tap = 0; tap < 9; ++tap) {
        const int down = (corner / 2 + tap / 3 + 1) / 2 - corner / 2;
        const int across = (corner % 2 + tap % 3 + 1) / 2 - corner % 2;
        if (2 * down + across != pixel) continue;
#pragma unroll
        for (int j = 0; j < V; ++j) total[j] += taps[tap][j];
      }
      Vec<V>::round(total).store(folded + ((corner * outputs + n) * 4 + pixel) * channels + channel);
    }
  }
};

// Copies an image of any strides to a channels-last one, cut or filled with zeros to its size.
struct Refit {
  const Element* x;
  Element* out;
  int64_t strides[4];
  int images, channels, height, width;

  template <int V>
  __device__ void at(int64_t pixel, int channel, int out_channels) const {
    const auto [line, column] = divide(pixel, width);
    const auto [image, row] = divide(line, height);
    const Element* const from = x + image * strides[0] + row * strides[2] + column * strides[3];
    float values[V];
#pragma unroll
    for (int j = 0; j < V; ++j) {
      values[j] = image < images && channel + j < channels ? static_cast<float>(from[(channel + j) * strides[1]]) : 0.f;
    }
    Vec<V>::round(values).store(out + pixel * out_channels + channel);
  }
};

// A 3x3 convolution with few outputs is a 1x1 one with nine times as many, [output, tap], followed
// by this sum over neighbours. The wide input is then read once, and not nine times.
struct AddTaps {
  const Element *taps, *bias;
  Element* out;
  int height, width, tap_channels;

  template <int V>
  __device__ void at(int64_t pixel, int output, int outputs) const {
    const auto [line, column] = divide(pixel, width);
    const int row = divide(line, height).remainder;
    float total = Vec<1>::load_or_zero(bias, output)[0];
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) {
      const int down = tap / 3 - 1, across = tap % 3 - 1;
      const bool inside = row + down >= 0 && row + down < height && column + across >= 0 && column + across < width;
      const int64_t neighbour = pixel + down * width + across;
      total += Vec<1>::load_or_zero(inside ? taps : nullptr, neighbour * tap_channels + 9 * output + tap)[0];
    }
    Vec<1>::round({total}).store(out + pixel * outputs + output);
  }
};

// A 1x1 convolution of a few channels in any strides, as a VAE has on either side of its latents.
struct Mix {
  const Element *x, *weight, *bias;
  Element* out;
  int64_t strides[4];
  int channels, height, width;

  template <int V>
  __device__ void at(int64_t pixel, int output, int outputs) const {
    const auto [line, column] = divide(pixel, width);
    const auto [image, row] = divide(line, height);
    const Element* const from = x + image * strides[0] + row * strides[2] + column * strides[3];
    float total = Vec<1>::load_or_zero(bias, output)[0];
#pragma unroll 4
    for (int c = 0; c < channels; ++c) {
      total += static_cast<float>(from[c * strides[1]]) * static_cast<float>(weight[output * channels + c]);
    }
    Vec<1>::round({total}).store(out + pixel * outputs + output);
  }
};

}  // namespace
}  // namespace spatial

using namespace spatial;

void mix(opbuild::Tensor x, opbuild::Tensor weight, MaybeTensor bias, opbuild::MutableTensor out) {
  const Mix body = {elements(x),
                    elements(weight),
                    elements(bias),
                    elements(out),
                    {x.stride(0), x.stride(1), x.stride(2), x.stride(3)},
                    int(x.size(1)),
                    int(x.size(2)),
                    int(x.size(3))};
  over_packs<1>(body, out.numel(), out.size(1));
}

void add_taps(opbuild::Tensor taps, MaybeTensor bias, opbuild::MutableTensor out) {
  const AddTaps body = {elements(taps),   elements(bias),   elements(out),
                        int(out.size(2)), int(out.size(3)), int(taps.size(1))};
  over_packs<1>(body, out.numel(), out.size(1));
}

void fold_taps(opbuild::Tensor weight, opbuild::MutableTensor folded) {
  const int64_t outputs = weight.size(0), channels = weight.size(1);
  over_packs<kWide>(FoldTaps{elements(weight), elements(folded), outputs}, outputs * channels, channels);
}

void refit(opbuild::Tensor x, opbuild::MutableTensor out) {
  const Refit body = {elements(x),    elements(out),  {x.stride(0), x.stride(1), x.stride(2), x.stride(3)},
                      int(x.size(0)), int(x.size(1)), int(x.size(2)),
                      int(x.size(3))};
  over_rows(body, out.numel(), out.size(1));
}

OPBUILD_EXPORT(refit);
OPBUILD_EXPORT(fold_taps);
OPBUILD_EXPORT(add_taps);
OPBUILD_EXPORT(mix);
