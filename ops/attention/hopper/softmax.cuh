// The online softmax of one thread's share of two rows, laid out as in wgmma.cuh.
//
// A weight is 2^((score - reference) * scale). Any reference gives the same result as long as the
// weights stay in range, so it need not follow the running maximum: the first block sets it, and
// later blocks are tried against it as it is. Their sum, needed anyway, shows whether a weight came
// near the top of fp16, and only then is the block redone with a new maximum. The reference never
// exceeds the row's maximum, so nothing underflows that would not have done.
#pragma once

#include <cfloat>

#include "layout.cuh"

namespace hopper {

using Scores = float[kKeys / 2];
using Weights = uint32_t[kKeys / 4];
using Output = float[kWidth / 2];

// Hides the columns from `limit` on, counted from this thread's first.
template <int FromStep>
DEVICE void mask(Scores& s, const int (&limit)[2]) {
#pragma unroll
  for (int i = 8 * FromStep; i < kKeys / 2; ++i) {
    if (i / 4 * 8 + i % 2 >= limit[i / 2 % 2]) s[i] = -INFINITY;
  }
}

struct Softmax {
  float reference[2];
  float sum[2];  // Of this thread's columns only.

  // An attempt rounds reference * scale, which shows in the weights once that is large.
  DEVICE bool may_attempt(float scale) const {
    return __all_sync(~0u, fmaxf(fabsf(reference[0]), fabsf(reference[1])) * scale <= 512.f);
  }

  // Weighs a block against the present reference. Returns whether the whole warp may keep that.
  DEVICE bool attempt(const Scores& s, Weights& weights, float scale) {
    constexpr float kLargestSum = 32768.f;
    const float shift[2] = {-reference[0] * scale, -reference[1] * scale};
    float added[2];
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const float a = ex2(fmaf(s[2 * i], scale, shift[i % 2]));
      const float b = ex2(fmaf(s[2 * i + 1], scale, shift[i % 2]));
      added[i % 2] = i < 2 ? a + b : added[i % 2] + (a + b);
      weights[i] = pack(a, b);
    }
    const bool kept = __all_sync(~0u, added[0] + added[1] <= kLargestSum);
    if (kept) sum[0] += added[0], sum[1] += added[1];
    return kept;
  }

  // Weighs a block against the maximum so far, and brings `o` to that reference.
  template <bool First>
  DEVICE void update(const Scores& s, Weights& weights, Output& o, float scale) {
    float factor[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = First ? -FLT_MAX : reference[row], odd = s[2 * row + 1];
#pragma unroll
      for (int i = 2 * row; i < kKeys / 2; i += 4)
        even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      const float top = warp_max(fmaxf(even, odd), 4);
      factor[row] = First ? 0.f : ex2((reference[row] - top) * scale);
      sum[row] = First ? 0.f : sum[row] * factor[row];
      reference[row] = top;
    }
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      // Subtracting first is exact for the scores that matter, however large they are.
      const float a = ex2((s[2 * i] - reference[i % 2]) * scale);
      const float b = ex2((s[2 * i + 1] - reference[i % 2]) * scale);
      sum[i % 2] += a + b;
      weights[i] = pack(a, b);
    }
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) o[i] = First ? 0.f : o[i] * factor[i / 2 % 2];
  }

  // What turns the accumulated row into the result.
  DEVICE float normaliser(int row) const {
    const float total = warp_sum(sum[row], 4);
    return total == 0.f ? 0.f : rcp(total);
  }
};

}  // namespace hopper
