// The online softmax of one thread's share of two rows, laid out as in wgmma.cuh.
//
// A weight is 2^((score - reference) * unit). Any reference gives the same result as long as the
// weights stay in range, so it need not follow the running maximum: the first block sets it, and
// later blocks are tried against it as it is. Their sum, needed anyway, shows whether a weight came
// near the top of its range, and only then is the block redone with a new maximum. The reference
// never exceeds the row's maximum, so nothing underflows that would not have done.
#pragma once

#include <cfloat>

#include "scores.cuh"

namespace hopper {

using Weights = uint32_t[kKeys / 4];
using Output = float[kWidth / 2];

// All of fp16's range. bf16 has fp32's, and leaves half of the exponents for the values.
constexpr float kLargestSum = BF16 ? 0x1p64f : 65504.f;

struct Softmax {
  float reference[2];
  float sum[2];  // Of this thread's columns only.

  // An attempt rounds reference * unit, which shows in the weights once that is large.
  DEVICE bool may_attempt(float unit) const {
    return __all_sync(~0u, fmaxf(fabsf(reference[0]), fabsf(reference[1])) * unit <= 512.f);
  }

  // Whether a typical score lies so far below the maximum that a later maximum will often be out
  // of an attempt's range. For normal scores in fp16, that is from a standard deviation of 13.
  DEVICE bool widely_spread(const Scores& s, float unit) const {
    constexpr float kGap = BF16 ? 176.f : 44.f;
    return __popc(__ballot_sync(~0u, (reference[0] - s[0]) * unit > kGap)) > 16;
  }

  // Weighs a block against the present reference. Returns whether the whole warp may keep that.
  // `scale` is to these scores what `unit` is to the reference.
  DEVICE bool attempt(const Scores& s, Weights& weights, float scale, float unit) {
    const float shift[2] = {-reference[0] * unit, -reference[1] * unit};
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
  DEVICE void update(const Scores& s, Weights& weights, Output& o, float unit) {
    float factor[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = First ? -FLT_MAX : reference[row], odd = s[2 * row + 1];
#pragma unroll
      for (int i = 2 * row; i < kKeys / 2; i += 4)
        even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      const float top = warp_max(fmaxf(even, odd), 4);
      factor[row] = First ? 0.f : ex2((reference[row] - top) * unit);
      sum[row] = First ? 0.f : sum[row] * factor[row];
      reference[row] = top;
    }
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      // Subtracting first is exact for the scores that matter, however large they are.
      const float a = ex2((s[2 * i] - reference[i % 2]) * unit);
      const float b = ex2((s[2 * i + 1] - reference[i % 2]) * unit);
      sum[i % 2] += a + b;
      weights[i] = pack(a, b);
    }
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) o[i] = First ? 0.f : o[i] * factor[i / 2 % 2];
  }
};

#if DROPOUT
// `row` and `column` are those of this thread's first weight.
DEVICE void drop(Weights& weights, opbuild::attention::DropoutBits bits, int row, int column,
                 uint32_t threshold) {
  const uint32_t first = bits.counter(row, column);
#pragma unroll
  for (int i = 0; i < kKeys / 4; ++i) {
    const uint32_t counter = first + i % 2 * 8 * bits.kQueryStep + i / 2 * 8 * bits.kKeyStep;
    if (bits(counter) < threshold) weights[i] &= 0xffff0000u;
    if (bits(counter + bits.kKeyStep) < threshold) weights[i] &= 0x0000ffffu;
  }
}
#endif

}  // namespace hopper
