// What the host tells the grouped GEMM, and the order in which its tiles are taken.
#pragma once

#include <cuda.h>

#include "../../spatial/cuda/element.cuh"
#include "../../spatial/hopper/ring.cuh"

namespace grouped {

using namespace spatial;

constexpr int kStreams = 3, kLayers = 9, kFewestSteps = 4;  // As in launch.py.

struct Tile : Stages<128, TILE_N, 192> {
  static constexpr int kBands = kN / kBand;
  static constexpr int kPacks = kN / 8;  // Of 8 outputs, in a row.
};

// A [batch, token, column] tensor, or none. Strides are in bytes, and 0 where it is broadcast.
struct Operand {
  void* base;
  int64_t batch_stride;
  int token_stride;

  __device__ char* at(int batch, int token, int byte) const {
    return static_cast<char*>(base) + batch * batch_stride + int64_t{token} * token_stride + byte;
  }
};

// In the order of the same names in launch.py.
enum Epilogue : int { kPlain, kTanhGelu, kGated, kGatedInFloat, kNormed, kRotated };

struct Layer {
  const Element* bias;
  Operand out;
  Operand term;    // The residual, or the norm's weight.
  Operand factor;  // The gate, or the rotary table, which has four bytes for each column.
  int length, width;
  int first_column;  // Among its stream's tiles.
  int epilogue;
  int column_mask;  // The head size less one where operands repeat by head, and else all ones.
  float eps;
};

// Layers that read the same input. Their tiles stand side by side, as if they were one layer.
struct Stream {
  int last_layer;
  int head_steps;         // Stages of k before the input's tail.
  int batch_rows, pairs;  // Rows of tiles in one batch entry; pairs of rows in all.
  int columns, group;     // Of tiles; the pairs that sweep across the weights together.
  int end;                // Of its pairs of tiles, among those of all streams.
};

struct Grouped {
  CUtensorMap inputs[kStreams][2], weights[kLayers];
  Stream streams[kStreams];
  Layer layers[kLayers];
  float* partial_sums;  // [job past `whole`, rank, row, half of a pack, pack, 4]
  int steps;
  // The first `whole` pairs of tiles are a job each. The last `cut` would leave most of the GPU
  // idle, so they are `splits` jobs each, of `split_steps` stages.
  int whole, cut, splits, split_steps;

  __device__ int jobs() const { return whole + cut * splits; }
};

struct Job {
  int pair, first_step, steps;
};

__device__ inline Job job_at(const Grouped& p, int index) {
  if (index < p.whole) return {index, 0, p.steps};
  const unsigned past = index - p.whole;
  const int first_step = past / p.cut * p.split_steps;
  return {p.whole + static_cast<int>(past % p.cut), first_step, min(p.split_steps, p.steps - first_step)};
}

// A tile's first output.
struct Place {
  int layer, batch, token, column;
};

struct Work {
  Place place;
  int stream;
  bool shares_weights;
};

// The two blocks of a cluster take tiles that are one above the other, and so share their weights.
// If a row of tiles is left over, they take neighbours in it.
__device__ inline Work work_at(const Grouped& p, unsigned pair, int rank) {
  Work w = {};
  while (pair >= p.streams[w.stream].end) ++w.stream;
  if (w.stream) pair -= p.streams[w.stream - 1].end;
  const Stream& s = p.streams[w.stream];
  unsigned row = 2 * s.pairs, column = 2 * (pair - s.pairs * s.columns) + rank;
  w.shares_weights = pair < s.pairs * s.columns;
  if (w.shares_weights) {
    const unsigned top = pair / (s.group * s.columns) * s.group, within = pair - top * s.columns;
    const unsigned height = min(s.group, s.pairs - top);
    column = within / height;
    row = 2 * (top + within - column * height) + rank;
  }
  int layer = s.last_layer;
  while (column < p.layers[layer].first_column) --layer;
  const int batch = row / s.batch_rows, token = (row - batch * s.batch_rows) * Tile::kM;
  w.place = {layer, batch, token, static_cast<int>(column - p.layers[layer].first_column) * Tile::kN};
  return w;
}

}  // namespace grouped
