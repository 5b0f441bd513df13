// The softmax's derivative, for one thread's share of two keys and a tile of queries.
// As in wgmma.cuh, element i has key i / 2 % 2 * 8 and query i / 4 * 8 + i % 2, from its first.
#pragma once

#include "loader.cuh"

namespace backward {

using Rounded = uint32_t[kRows / 4];

// Where a query's number stands among its tile's statistics: a thread reads four at a time.
DEVICE int statistics_order(int row) {
  return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
}

class Scores {
 public:
  static constexpr int kCount = kRows / 2;
  float s[kCount];   // The scores, and then P.
  float dp[kCount];  // dP, and then dS.

  DEVICE Scores(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE void open(const Block& block) {
    visible = uniform(block.visible[warp / 2]) >> warp % 2 * 16 & 0xffff;
    if constexpr (kBiased) {
      const MaskElement* mask =
          p.mask + block.place.batch * p.mask_strides[0] + block.place.head * p.mask_strides[1];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = min(block.place.row + first_key() + 8 * half, p.work.kv_len - 1);
        bias[half] = float(mask[key * p.mask_strides[2]]);
      }
    }
  }

  // dP - delta.
  DEVICE void centre(int stage) {
    if constexpr (kDropout) drop(step_in(stage));
    for_queries(stage, kRows * 4, [&](int i, float delta) { dp[i] -= delta; });
  }

  // tanh by way of an exponential: tanh.approx's error would be magnified by the cap.
  DEVICE void cap() {
    const float slope = __fdividef(2 * kLog2E * p.scale, p.softcap);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      s[i] = fmaf(rcp(1.f + ex2(s[i] * slope)), -2.f, 1.f);
      dp[i] *= fmaf(-s[i], s[i], 1.f);
    }
  }

  // Leaves log2(P).
  DEVICE void subtract_lse(int stage, int flags) {
    const float scale = kSoftcap ? p.softcap : p.scale;
    for_queries(stage, 0, [&](int i, float minus_lse) {
      // A bias and lse may both be near the largest float, so they meet before the change of base.
      s[i] = kBiased ? (fmaf(s[i], scale, bias[i / 2 % 2]) + minus_lse) * kLog2E
                     : fmaf(s[i], scale * kLog2E, minus_lse);
    });
    if (STAGGER & 1) hide_if_needed(stage, flags, -INFINITY);
  }

  DEVICE void exponentiate(int stage, int flags) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) s[i] = ex2(s[i]);
    if (STAGGER != 1) hide_if_needed(stage, flags, 0.f);
  }

  DEVICE void multiply() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      dp[i] *= s[i];
      if (kDropout && !(kept >> i & 1)) s[i] = 0.f;
    }
  }

  DEVICE void round(Rounded& weights, Rounded& slopes) const {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      weights[i] = pack(s[2 * i], s[2 * i + 1]);
      slopes[i] = pack(dp[2 * i], dp[2 * i + 1]);
    }
  }

 private:
  DEVICE int first_key() const { return 16 * warp + lane() / 4; }
  static DEVICE int first_query() { return lane() % 4 * 2; }
  static DEVICE constexpr int key_of(int i) { return i / 2 % 2 * 8; }
  static DEVICE constexpr int query_of(int i) { return i / 4 * 8 + i % 2; }

  template <class Use>
  static DEVICE void for_queries(int stage, int offset, Use use) {
    const uint32_t from = shared(kStatisticsAt + stage * kStatisticsBytes + offset);
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      const float4 x = ld_shared(from + lane() % 4 * 16 + 8 * i);
      use(i, x.x), use(i + 1, x.y), use(i + 2, x.x), use(i + 3, x.y);
      use(i + 4, x.z), use(i + 5, x.w), use(i + 6, x.z), use(i + 7, x.w);
    }
  }

  DEVICE void hide_if_needed(int stage, int flags, float nothing) {
    if (!(kBanded && flags & kCrossed) && visible == 0xffff) return;
    const Step& step = step_in(stage);
    __syncwarp();  // Keeps the caller's test a branch.
    // Each key is seen by `span + 1` queries from its `lowest` on.
    const uint32_t span = uint32_t(p.work.left) + p.work.right;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool seen = visible >> (lane() / 4 + 8 * half) & 1;
      const int lowest =
          seen ? step.diagonal + first_key() + 8 * half - first_query() - p.work.right : kRows;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const bool hidden = kBanded ? uint32_t(query_of(i) - lowest) > span : !seen;
        if (key_of(i) == 8 * half && hidden) s[i] = nothing;
      }
    }
  }

  DEVICE void drop(const Step& step) {
    const opbuild::attention::DropoutBits bits{step.counter, step.salt};
    const opbuild::attention::DropoutBits own{bits.counter(first_query(), first_key()), bits.salt};
    kept = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool keep = own(own.counter(query_of(i), key_of(i))) >= p.dropout_threshold;
      dp[i] = keep ? dp[i] * p.dropout_scale : 0.f;
      kept |= uint32_t{keep} << i;
    }
  }

  const Params& p;
  const int warp;
  uint32_t visible;  // A bit for each of the warp's keys.
  float bias[2];
  uint32_t kept;
};

}  // namespace backward
