// Rewrites a row-major weight, for one call, as the stages that the convolution copies whole.
//
// Layout: [output, channel, time, y, x] becomes [corner, tile of outputs, time, step of channels,
// y, x, row, 64 bytes], swizzled, with zeros past the last output and channel. Tiling: 16 bytes a
// thread, and neighbours read neighbouring taps. Bound: latency, as weights are a few megabytes.
#pragma once

#include <opbuild/sm90/wgmma_tf32.cuh>

#include "tile.cuh"

namespace video {

struct Packing {
  const Element* weight;
  Element* packed;
  int outputs, channels, count;
  Divisor taps, times, steps, tiles;
  bool upsample;
};

// After doubling an image, a 3x3 window covers 2x2 pixels, and the taps that meet the same pixel
// add up. Along one axis, corner 0 has taps {0} and {1, 2}, and corner 1 has {0, 1} and {2}.
__device__ inline float folded(const Element* window, int corner, int pixel) {
  float total = 0.f;
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) {
    const int down = (corner / 2 + tap / 3 + 1) / 2 - corner / 2, across = (corner % 2 + tap % 3 + 1) / 2 - corner % 2;
    if (2 * down + across == pixel) total += static_cast<float>(window[tap]);
  }
  return total;
}

__global__ void __launch_bounds__(256) pack_kernel(const __grid_constant__ Packing p) {
  int index = blockIdx.x * 256 + threadIdx.x;
  await_inputs();
  if (index >= p.count) return;
  const int chunk = index % 4;
  index /= 4;
  const int tap = p.taps.peel(index), time = p.times.peel(index), step = p.steps.peel(index);
  const int row = index % kOutputs, column = index / kOutputs;
  int corner = column;
  const int output = p.tiles.peel(corner) * kOutputs + output_of_row(row), channel = step * kDepth + chunk * kWide;

  float values[kWide] = {};
  if (output < p.outputs && channel < p.channels) {
#pragma unroll
    for (int j = 0; j < kWide; ++j) {
      const int64_t window = (int64_t{output} * p.channels + channel + j) * p.times + time;
      values[j] = p.upsample ? folded(p.weight + window * 9, corner, tap) : float(p.weight[window * p.taps + tap]);
      if constexpr (sizeof(Element) == 4) values[j] = __uint_as_float(opbuild::sm90::round_to_tf32(values[j]));
    }
  }
  const int64_t stage = ((column * p.times + time) * p.steps + step) * p.taps + tap;
  Wide::round(values).store(p.packed + (stage * kOutputs + row) * kDepth + (chunk ^ (row / 2 % 4)) * kWide);
}

}  // namespace video
