// The grouped GEMM's epilogues, on outputs that have their bias and have been rounded once, as a
// linear layer's are. A warp lies along the rows of a tile, with a pack of 8 outputs in each lane.
#pragma once

#include <opbuild/device/activations.cuh>

#include "work.cuh"

namespace grouped {

constexpr int kAtOnce = 4;                      // Packs in a lane, whose loads are in flight together.
constexpr int kRowsAcross = 32 / Tile::kPacks;  // Rows that a warp spans.
constexpr int kRowsAtOnce = kAtOnce * kRowsAcross;

using Packs = Vec<8>[kAtOnce];

__device__ inline int lane_pack() { return threadIdx.x % Tile::kPacks; }
__device__ inline int lane_row() { return threadIdx.x % 32 / Tile::kPacks; }

// A lane's column of an operand, in one tile.
struct Column {
  char* top;
  int stride;

  __device__ Column(const Operand& operand, Place tile, int byte) : stride(operand.token_stride) {
    top = operand.at(tile.batch, tile.token + lane_row(), byte);
    // The compiler would rather work these out again for each row, at the pace of a lone warp.
    asm volatile("" : "+l"(top), "+r"(stride));
  }

  template <class T>
  __device__ T* at(int row) const {
    T* address;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(stride), "l"(top));
    __builtin_assume(__isGlobal(address));
    return address;
  }
};

struct Floats {
  float4 halves[2];

  __device__ float operator[](int i) const { return reinterpret_cast<const float*>(halves)[i]; }
};

template <class Value>
__device__ void round_each(Packs& packs, Value value) {
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    float y[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) y[j] = value(i, j);
    packs[i] = Vec<8>::round(y);
  }
}

// Rounds once, so it gives what the same in fp32 would.
__device__ inline Vec<8> multiply_add(Vec<8> a, Vec<8> b, Vec<8> c) {
  using Pair = std::conditional_t<BF16, __nv_bfloat162, __half2>;
  const auto pair = [](uint32_t& word) -> Pair& { return reinterpret_cast<Pair&>(word); };
#pragma unroll
  for (int i = 0; i < 4; ++i) pair(c.items[i]) = __hfma2(pair(a.items[i]), pair(b.items[i]), pair(c.items[i]));
  return c;
}

// A lane's way out of one tile.
template <int kEpilogue>
struct Ending {
  Column out, term, factor;
  int rows;  // From the lane's first, that lie inside the result.
  bool has_term, has_factor, wide_heads;
  float eps;

  __device__ Ending(const Layer& layer, Place tile, int column)
      : out(layer.out, tile, column * sizeof(Element)),
        term(layer.term, tile, (column & layer.column_mask) * sizeof(Element)),
        factor(layer.factor, tile, (column & layer.column_mask) * (kEpilogue == kGated ? sizeof(Element) : 4)),
        rows(column < layer.width ? layer.length - tile.token - lane_row() : 0),
        has_term(layer.term.base),
        has_factor(layer.factor.base),
        wide_heads(layer.column_mask >= 64),
        eps(layer.eps) {}

  // Ends kRowsAtOnce rows from the `first` on. `fetch` fills in a lane's packs, and may wait for them.
  template <class Fetch>
  __device__ void end(int first, Fetch fetch) const {
    Packs packs, terms = {};
    if constexpr (kEpilogue == kPlain) {
      fetch(packs);
    } else if constexpr (kEpilogue == kTanhGelu) {
      fetch(packs);
      round_each(packs, [&](int i, int j) { return gelu_tanh(packs[i][j]); });
    } else if constexpr (kEpilogue == kGated) {
      const auto ones = Vec<8>::round({1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f});
      Packs gates = {ones, ones, ones, ones};
      load(has_term, term, first, terms);
      load(has_factor, factor, first, gates);
      fetch(packs);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) packs[i] = multiply_add(packs[i], gates[i], terms[i]);
    } else if constexpr (kEpilogue == kGatedInFloat) {
      Floats gates[kAtOnce] = {};
      load(has_term, term, first, terms);
      load(true, factor, first, gates);
      fetch(packs);
      round_each(packs, [&](int i, int j) { return packs[i][j] * gates[i][j] + terms[i][j]; });
    } else {
      Vec<8> weight = Vec<8>::round({1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f});
      Floats turns[kAtOnce] = {};
      if (has_term) weight = *term.at<Vec<8>>(0);
      if constexpr (kEpilogue == kRotated) load(true, factor, first, turns);
      fetch(packs);
      float scales[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) scales[i] = head_scale(packs[i]);
      const auto normed = [&](int i, int j) { return packs[i][j] * scales[i] * weight[j]; };
      round_each(packs, [&](int i, int j) {
        if constexpr (kEpilogue == kNormed) return normed(i, j);
        const float cos = turns[i][j & ~1], sin = turns[i][j | 1];
        return normed(i, j) * cos + normed(i, j ^ 1) * (j % 2 ? sin : -sin);
      });
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * kRowsAcross;
      // Results are the first to leave L2, where they would displace inputs that are read again.
      if (row < rows) __stcs(out.at<uint4>(row), reinterpret_cast<uint4&>(packs[i]));
    }
  }

  template <class T>
  __device__ void load(bool wanted, const Column& from, int first, T (&to)[kAtOnce]) const {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * kRowsAcross;
      if (wanted && row < rows) to[i] = *from.at<T>(row);
    }
  }

  // The reciprocal of the root mean square of a pack's head, which is in 8 lanes or in 16.
  __device__ float head_scale(Vec<8> pack) const {
    float squares = 0.f;
#pragma unroll
    for (int j = 0; j < 8; ++j) squares += pack[j] * pack[j];
    squares = warp_sum(squares, 8);
    const float others = __shfl_xor_sync(~0u, squares, 8);
    const float scale = rsqrtf((wide_heads ? (squares + others) / 128 : squares / 64) + eps);
    return has_term ? scale : 1.f;
  }
};

// Brings a tile's residual to L2 during its last steps, 8 rows in each. Any sooner, and the inputs of
// a long k would displace it.
struct ResidualPrefetch {
  static constexpr int kSteps = Tile::kM / 8;
  const char* top;
  int stride, rows;

  __device__ ResidualPrefetch(const Layer& layer, Place tile) : stride(layer.term.token_stride) {
    const int lane = threadIdx.x % 32, token = tile.token + lane / 4, column = tile.column + lane % 4 * Tile::kN / 4;
    const bool gated = layer.epilogue == kGated || layer.epilogue == kGatedInFloat;
    top = layer.term.at(tile.batch, token, column * sizeof(Element));
    rows = gated && layer.term.base && column < layer.width ? layer.length - token : 0;
  }

  __device__ void advance(int steps_left) const {
    const int row = 8 * (kSteps - steps_left);
    if (row >= 0 && row < rows) prefetch_to_l2(top + int64_t{row} * stride);
  }
};

// Calls `body` with the tile's kind of Ending, so that its loops have no choices left to make.
template <class Body>
__device__ void with_ending(const Grouped& p, Place tile, Body body) {
  const Layer& layer = p.layers[tile.layer];
  const int column = tile.column + 8 * lane_pack();
  switch (layer.epilogue) {
    case kPlain: return body(Ending<kPlain>(layer, tile, column));
    case kTanhGelu: return body(Ending<kTanhGelu>(layer, tile, column));
    case kGated: return body(Ending<kGated>(layer, tile, column));
    case kGatedInFloat: return body(Ending<kGatedInFloat>(layer, tile, column));
    case kNormed: return body(Ending<kNormed>(layer, tile, column));
    default: return body(Ending<kRotated>(layer, tile, column));
  }
}

}  // namespace grouped
