// The grouped GEMM's epilogues, on outputs that have their bias and have been rounded once, as a
// linear layer's are. A warp lies along the rows of a tile, with a pack of 8 outputs in each lane.
#pragma once

#include <opbuild/device/activations.cuh>

#include "work.cuh"

namespace grouped {

constexpr int kAtOnce = 4;                      // Packs in a lane, whose loads are in flight together.
constexpr int kRowsAcross = 32 / Tile::kPacks;  // Rows that a warp spans.
constexpr int kRowsAtOnce = kAtOnce * kRowsAcross;

__device__ inline int lane_pack() { return threadIdx.x % Tile::kPacks; }

// The row of a lane's pack `i`, where its warp's first is `first`.
__device__ inline int lane_row(int first, int i) { return first + i * kRowsAcross + threadIdx.x % 32 / Tile::kPacks; }

// What one pack needs besides its own values.
struct Operands {
  Vec<8> term;
  uint32_t factor[8];

  __device__ void gate_and_add(const Layer& layer, float (&y)[8]) const {
    const Vec<8> gate = {{factor[0], factor[1], factor[2], factor[3]}};
    if (layer.factor_bytes == 4) {
#pragma unroll
      for (int j = 0; j < 8; ++j) y[j] = y[j] * __uint_as_float(factor[j]) + term[j];
    } else if (layer.factor_bytes) {
#pragma unroll
      for (int j = 0; j < 8; ++j) y[j] = y[j] * gate[j] + term[j];
    } else {
#pragma unroll
      for (int j = 0; j < 8; ++j) y[j] += term[j];
    }
  }

  __device__ void rotate(float (&y)[8]) const {
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      const float cos = __uint_as_float(factor[j]), sin = __uint_as_float(factor[j + 1]), even = y[j];
      y[j] = even * cos - y[j + 1] * sin;
      y[j + 1] = even * sin + y[j + 1] * cos;
    }
  }
};

// A lane's way out of one tile.
struct Ending {
  const Layer& layer;
  char *out, *term, *factor;
  int rows;  // That lie inside the result.

  __device__ Ending(const Grouped& p, Place tile) : layer(p.layers[tile.layer]) {
    const int column = tile.column + 8 * lane_pack(), repeating = column & layer.column_mask;
    out = layer.out.at(tile.batch, tile.token, column * sizeof(Element));
    term = layer.term.at(tile.batch, tile.token, repeating * sizeof(Element));
    factor = layer.factor.at(tile.batch, tile.token, repeating * layer.factor_bytes);
    rows = column < layer.width ? layer.length - tile.token : 0;
  }

  __device__ void prefetch_residual(int first, int count) const {
    if (layer.epilogue != kGated || !layer.term.base) return;
    // The 8 lanes whose packs share a cache line take a row each.
    for (int i = threadIdx.x % 8; i < count / kRowsAcross; i += 8) {
      const int row = lane_row(first, i);
      if (row < rows) prefetch_to_l2(term + int64_t{row} * layer.term.token_stride);
    }
  }

  // Ends kRowsAtOnce rows from the `first` on. `fetch` fills in a lane's packs, and may wait for them.
  template <class Fetch>
  __device__ void end(int first, Fetch fetch) const {
    Vec<8> packs[kAtOnce];
    if (layer.epilogue == kPlain) {
      fetch(packs);
    } else if (layer.epilogue == kTanhGelu) {
      fetch(packs);
      change(packs, [&](int, float (&y)[8]) {
#pragma unroll
        for (float& value : y) value = gelu_tanh(value);
      });
    } else if (layer.epilogue == kGated) {
      Operands operands[kAtOnce] = {};
      load_terms<kAtOnce>(first, operands);
      load_factors(first, operands);
      fetch(packs);
      change(packs, [&](int i, float (&y)[8]) { operands[i].gate_and_add(layer, y); });
    } else {
      Operands operands[kAtOnce] = {};
      load_terms<1>(first, operands);
      load_factors(first, operands);
      fetch(packs);
      float scales[kAtOnce];
      head_scales(packs, scales);
      change(packs, [&](int i, float (&y)[8]) {
        if (layer.term.base) {
#pragma unroll
          for (int j = 0; j < 8; ++j) y[j] = y[j] * scales[i] * operands[0].term[j];
        }
        if (layer.factor_bytes) operands[i].rotate(y);
      });
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = lane_row(first, i);
      st_global_if(row < rows, out + int64_t{row} * layer.out.token_stride, packs[i].items);
    }
  }

  template <int kCount>
  __device__ void load_terms(int first, Operands (&operands)[kAtOnce]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = lane_row(first, i);
      const auto* from = reinterpret_cast<const Element*>(term + int64_t{row} * layer.term.token_stride);
      if (layer.term.base && row < rows) operands[i].term = Vec<8>::load(from);
    }
  }

  __device__ void load_factors(int first, Operands (&operands)[kAtOnce]) const {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = lane_row(first, i);
      const auto* from = reinterpret_cast<const uint4*>(factor + int64_t{row} * layer.factor.token_stride);
      auto* const to = reinterpret_cast<uint4*>(operands[i].factor);
      if (layer.factor_bytes && row < rows) to[0] = from[0];
      if (layer.factor_bytes == 4 && row < rows) to[1] = from[1];
    }
  }

  // The reciprocal of the root mean square of each pack's head, which is in 8 lanes or in 16.
  __device__ void head_scales(const Vec<8> (&packs)[kAtOnce], float (&scales)[kAtOnce]) const {
    const bool wide = layer.column_mask >= 64;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float squares = 0.f;
#pragma unroll
      for (int j = 0; j < 8; ++j) squares += packs[i][j] * packs[i][j];
      squares = warp_sum(squares, 8);
      const float others = __shfl_xor_sync(~0u, squares, 8);
      scales[i] = rsqrtf((wide ? (squares + others) / 128 : squares / 64) + layer.eps);
    }
  }

  template <class Change>
  __device__ static void change(Vec<8> (&packs)[kAtOnce], Change change) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float y[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) y[j] = packs[i][j];
      change(i, y);
      packs[i] = Vec<8>::round(y);
    }
  }
};

}  // namespace grouped
