// The grouped GEMM's epilogues, on packs of 8 neighbouring outputs that have their bias and have
// been rounded once, as a linear layer's are. A quad of threads holds a band of one row.
#pragma once

#include <opbuild/device/activations.cuh>

#include "work.cuh"

namespace grouped {

constexpr int kHeadPacks = Tile::kBands % 4 ? 2 : 4;  // A thread's share of the largest head.

__device__ inline Place place_in_tile(Place tile, int warp) {
  const int lane = threadIdx.x % 32;
  return {tile.layer, tile.batch, tile.token + 16 * warp + lane / 4, tile.column + lane % 4 * 8};
}

__device__ inline Place place_of_pack(Place first, unsigned pack) {
  const int row = pack / Tile::kBands, band = pack % Tile::kBands;
  return {first.layer, first.batch, first.token + 8 * row, first.column + kBand * band};
}

__device__ inline Vec<8> bias_at(const Layer& layer, int column) {
  return Vec<8>::load_or_zero(column < layer.width ? layer.bias : nullptr, column);
}

// One pack's way out: `load` what it needs, and `store` it when that has had time to arrive.
struct Ending {
  Vec<8> term;
  uint32_t factor[8];

  __device__ void load(const Layer& layer, Place at) {
    if (at.token >= layer.length || at.column >= layer.width) return;
    const int column = at.column & layer.column_mask;
    if (layer.term.base) term = Vec<8>::load(reinterpret_cast<Element*>(layer.term.row(at.batch, at.token)) + column);
    if (!layer.factor.base) return;
    const auto* from = reinterpret_cast<uint4*>(layer.factor.row(at.batch, at.token) + column * layer.factor_bytes);
    reinterpret_cast<uint4*>(factor)[0] = from[0];
    if (layer.factor_bytes == 4) reinterpret_cast<uint4*>(factor)[1] = from[1];
  }

  // `scale` is what head_scale() gave for this pack's head.
  __device__ void store(const Layer& layer, Place at, Vec<8> pack, float scale) const {
    if (layer.epilogue != kPlain) {
      float y[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) y[j] = pack[j];
      if (layer.epilogue == kTanhGelu) {
#pragma unroll
        for (float& value : y) value = gelu_tanh(value);
      } else if (layer.epilogue == kGated) {
        gate_and_add(layer, y);
      } else {
        normalise_and_rotate(layer, y, scale);
      }
      pack = Vec<8>::round(y);
    }
    Element* const row = reinterpret_cast<Element*>(layer.out.row(at.batch, at.token));
    st_global_if(at.token < layer.length && at.column < layer.width, row + at.column, pack.items);
  }

  __device__ void gate_and_add(const Layer& layer, float (&y)[8]) const {
    if (layer.factor_bytes == 4) {
#pragma unroll
      for (int j = 0; j < 8; ++j) y[j] *= __uint_as_float(factor[j]);
    } else if (layer.factor_bytes) {
      const Vec<8> gate = {{factor[0], factor[1], factor[2], factor[3]}};
#pragma unroll
      for (int j = 0; j < 8; ++j) y[j] *= gate[j];
    }
    if (!layer.term.base) return;
#pragma unroll
    for (int j = 0; j < 8; ++j) y[j] += term[j];
  }

  __device__ void normalise_and_rotate(const Layer& layer, float (&y)[8], float scale) const {
    if (layer.term.base) {
#pragma unroll
      for (int j = 0; j < 8; ++j) y[j] = y[j] * scale * term[j];
    }
    if (!layer.factor_bytes) return;
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      const float cos = __uint_as_float(factor[j]), sin = __uint_as_float(factor[j + 1]), even = y[j];
      y[j] = even * cos - y[j + 1] * sin;
      y[j + 1] = even * sin + y[j + 1] * cos;
    }
  }
};

__device__ inline bool starts_head(const Layer& layer, unsigned pack) {
  return layer.epilogue == kHeads && !(pack % Tile::kBands * kBand & layer.column_mask);
}

__device__ inline float sum_of_squares(Vec<8> pack) {
  float even = 0.f, odd = 0.f;
#pragma unroll
  for (int j = 0; j < 8; j += 2) even += pack[j] * pack[j], odd += pack[j + 1] * pack[j + 1];
  return even + odd;
}

// The reciprocal of a head's root mean square, from each thread's share of its squares.
__device__ inline float head_scale(const Layer& layer, float squares) {
  return rsqrtf(__fdividef(warp_sum(squares, 4), layer.column_mask + 1) + layer.eps);
}

// Ends kHeadPacks packs at once, from the `first` on, where there is nothing to hide the loads behind.
__device__ inline void end_packs(const Layer& layer, Place place, int first, const Vec<8>* packs) {
  Ending endings[kHeadPacks] = {};
  place = place_of_pack(place, first);
#pragma unroll
  for (int i = 0; i < kHeadPacks; ++i) endings[i].load(layer, place_of_pack(place, i));
  float scale = 0.f;
#pragma unroll
  for (int i = 0; i < kHeadPacks; ++i) {
    if (i % 2 == 0 && starts_head(layer, i)) {
      float squares = 0.f;
#pragma unroll
      for (int j = i; j < kHeadPacks; ++j) {
        if ((j - i) * kBand < layer.column_mask) squares += sum_of_squares(packs[j]);
      }
      scale = head_scale(layer, squares);
    }
    endings[i].store(layer, place_of_pack(place, i), packs[i], scale);
  }
}

}  // namespace grouped
