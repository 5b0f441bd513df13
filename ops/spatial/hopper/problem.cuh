// What the host tells the GEMM kernel, and the tilings that it is built for.
#pragma once

#include <cuda.h>

#include "../cuda/element.cuh"
#include "ring.cuh"

namespace spatial {

constexpr int kGemmThreads = 384;
constexpr int kFewLayers = 3, kManyLayers = 24;  // The second fills the 4 KB of kernel arguments.

struct Geometry {
  int images, height, width;  // Of the grid of pixels that tiles cover.
  int box_images;
  Divisor box_height, box_width, boxes_down, boxes_across;
  Divisor taps_across, channel_steps;  // Of the window; stages in one tap.
  int stride, padding, channels, head_channels;
  int main_steps, head_steps, steps;  // Stages up to the end of each input.
  int outputs;                        // A pixel's, in memory.
  Divisor near_tiles, far_tiles;      // Along which neighbouring blocks differ, and the other way.
  int splits, split_steps, work_count, activation;
  bool pixels_first;  // Whether near_tiles counts boxes, and not outputs.
  bool upsampled;     // Four sets of weights, one for each corner of a 2x2 patch of the output.
};

// Several weights side by side are several layers on one input. A shortcut's are the second.
template <int kLayers>
struct Gemm {
  CUtensorMap x, shortcut[2], weights[kLayers];
  Geometry g;
  const Element *residual, *shortcut_bias;
  Element* out;
  float* partial_sums;  // [split, pixel, output]
  int ends[kLayers];    // The output at which each layer ends.
  const Element* biases[kLayers];
};

template <int M, int N, bool Turns = false>
struct Tile : Stages<M, N> {
  static constexpr bool kTurns = Turns;
  static constexpr int kSlices = M / (Turns ? 64 : 128);  // Of 64 pixels, for one warpgroup.
  static constexpr bool kManyRegisters = kSlices * N > 160;
  static constexpr bool kCanActivate = kSlices * N <= 128;  // The others are spared its code.
  static constexpr bool kCanGate = N % (2 * kBand) == 0;
};

template <int kLayers>
using GemmKernel = void (*)(Gemm<kLayers>);

// Instantiated in tiles_*.cu, which are several so that they compile in parallel.
template <class T, int kLayers = kFewLayers>
GemmKernel<kLayers> kernel_for();

}  // namespace spatial
