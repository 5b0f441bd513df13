// What happens to one thread's scores before the softmax: the soft cap, a bias, and hiding.
#pragma once

#include <cmath>

#include "layout.cuh"

namespace hopper {

using Scores = float[kKeys / 2];

// Of this thread's first score, within the tile and the block.
DEVICE int own_row(int warp) { return 16 * warp + lane() / 4; }
DEVICE int own_column() { return lane() % 4 * 2; }

// What turns the softmax's reference into a power of two. Scores are left unscaled, except beside
// a bias: dividing that by the scale would overflow for the lowest float, which masks often hold.
DEVICE float unit(const Params& p) { return kKeyMask ? kLog2e : p.scale; }

// s becomes tanh(s * by) / by. The hardware's tanh has 11 bits, too few for a logit near 50, and
// the exact form triples the load on the exponentials' unit. So a polynomial serves wherever it
// can.
DEVICE void cap(Scores& s, float by) {
  float top[2] = {};
#pragma unroll
  for (int i = 0; i < kKeys / 2; ++i) top[i % 2] = fmaxf(top[i % 2], fabsf(s[i]));
  if (__all_sync(~0u, fmaxf(top[0], top[1]) * by <= 1.f)) {
    // tanh(x) / x in x * x, to within 1e-6 of itself up to x = 1.
    constexpr float kTerms[] = {-0.00312648459f, 0.0169062045f, -0.0517681328f,
                                0.132884858f,    -0.333302793f, 1.f};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const float x = s[i] * by, square = x * x;
      float ratio = kTerms[0];
#pragma unroll
      for (int term = 1; term < 6; ++term) ratio = fmaf(ratio, square, kTerms[term]);
      s[i] *= ratio;
    }
  } else {
    const float limit = rcp(by), exponent = 2 * kLog2e * by;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      s[i] = fmaf(rcp(1.f + ex2(s[i] * exponent)), -2 * limit, limit);
    }
  }
}

DEVICE void add_bias(Scores& s, int offset, float scale) {
  const auto* bias = reinterpret_cast<const float2*>(shared_memory + offset) + lane() % 4;
#pragma unroll
  for (int i = 0; i < kKeys / 2; i += 4) {
    const float2 pair = bias[i];
#pragma unroll
    for (int j = 0; j < 4; ++j) s[i + j] = fmaf(s[i + j], scale, j % 2 ? pair.y : pair.x);
  }
}

// One bit for each of this thread's columns that lies less than `limit` after its first.
DEVICE uint32_t columns_before(int limit) {
  limit = max(limit, 0);
  return __funnelshift_lc(~0u, 0, limit / 8 * 2 + min(limit % 8, 2));
}

template <int FromStep, int ToStep>
DEVICE void keep_only(Scores& s, const uint32_t (&seen)[2]) {
  static_assert(kKeys / 4 <= 32);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
#pragma unroll
    for (int bit = 4 * FromStep; bit < 4 * ToStep; ++bit) {
      float& score = s[bit / 2 * 4 + 2 * row + bit % 2];
      score = seen[row] >> bit & 1 ? score : -INFINITY;
    }
  }
}

// Hides the keys that lie outside the band, or after the last one.
DEVICE void hide(Scores& s, const Params& p, const Task& task, int warp, int block) {
  const int first_key = block * kKeys, first_column = first_key + own_column();
  const int key_count = task.keys(p).length;
  uint32_t seen[2];
  seen[0] = seen[1] = columns_before(key_count - first_column);
  if (kDealt || p.banded) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int diagonal = task.position(p) + own_row(warp) + 8 * row - first_column;
      seen[row] &= columns_before(diagonal + p.right + 1);
      if constexpr (kDealt) seen[row] &= ~columns_before(diagonal - p.left);
    }
  }
  keep_only<kKeySteps - 1, kKeySteps>(s, seen);
  if (kDealt || p.banded || key_count - first_key < kKeys - 16)
    keep_only<0, kKeySteps - 1>(s, seen);
}

}  // namespace hopper
