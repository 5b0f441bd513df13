// The tiling of this build (-DOUTPUTS, -DSLICES), and the order of the weights that suits it.
#pragma once

#include "../cuda/video.cuh"

namespace video {

constexpr int kOutputs = OUTPUTS;  // Of a tile.
constexpr int kSlices = SLICES;    // A warpgroup's squares of 8 x 8 pixels, side by side.
constexpr int kRowBytes = 64;      // Of one pixel or one output in a stage. 96 channels fill three.
constexpr int kDepth = kRowBytes / sizeof(Element);
constexpr int kHaloBytes = (10 * (8 * kSlices + 2) * kRowBytes + 511) / 512 * 512;

// Outputs are shuffled within a band, so that a thread's accumulators are 16 bytes of neighbours.
constexpr int kBand = 4 * kWide, kBands = kOutputs / kBand;

__device__ constexpr int output_of_row(int row) {
  return row / kBand * kBand + row % 8 / 2 * kWide + row % kBand / 8 * 2 + row % 2;
}

// Where output j of a band is in a slice's sums, for a thread's upper (0) or lower (1) pixel.
__device__ constexpr int sum_at(int line, int band, int j) { return band * kBand / 2 + j / 2 * 4 + line * 2 + j % 2; }

struct Halos {
  static constexpr int kStageBytes = 2 * kHaloBytes, kStages = 3;
  static constexpr int kBytes = kStages * kStageBytes + 512;
};

struct Taps {
  static constexpr int kStageBytes = kOutputs * kRowBytes;
  static constexpr int kFit = (225 * 1024 - Halos::kBytes) / kStageBytes, kStages = kFit < 16 ? kFit : 16;
  static constexpr int kBytes = kStages * kStageBytes + 512;
};

}  // namespace video
