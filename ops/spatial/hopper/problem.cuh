// What the host tells the GEMM kernel, and the tiling that it is built for.
#pragma once

#include <cuda.h>

#include "../cuda/element.cuh"
#include "ring.cuh"

namespace spatial {

constexpr int kGemmThreads = 384;
constexpr int kLayers = LAYERS;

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
struct Gemm {
  CUtensorMap x, shortcut[2], weights[kLayers];
  Geometry g;
  const Element *residual, *shortcut_bias;
  Element* out;
  float* partial_sums;  // [split, pixel, output]
  int ends[kLayers];    // The output at which each layer ends.
  const Element* biases[kLayers];
};

struct Tile : Stages<TILE_M, TILE_N> {
  static constexpr bool kTurns = TURNS;
  static constexpr int kSlices = kM / (kTurns ? 64 : 128);  // Of 64 pixels, for one warpgroup.
  static constexpr bool kManyRegisters = kSlices * kN > 160;
  static constexpr bool kCanActivate = kSlices * kN <= 128;  // The others are spared its code.
  static constexpr bool kCanGate = kN % (2 * kBand) == 0;
};

}  // namespace spatial
