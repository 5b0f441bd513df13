// The softmax's derivative, for one thread's share of two keys and a tile of queries.
// As in wgmma.cuh, element i has key i / 2 % 2 * 8 and query i / 4 * 8 + i % 2, from its first.
#pragma once

#include "loader.cuh"
#include "statistics.cuh"

namespace backward {

using Rounded = uint32_t[kRows / 4];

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

  DEVICE void find_seen(int stage, int flags) {
    seen = 0;
    if (!hides(flags)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t queries = 0xffff;
      if constexpr (kBanded) {
        const int level = step_in(stage).diagonal + first_key() + 8 * half - first_query();
        queries = queries_before(level + p.work.left + 1) & ~queries_before(level - p.work.right);
      }
      if (visible >> (lane() / 4 + 8 * half) & 1) seen |= queries << 16 * half;
    }
  }

  DEVICE void subtract_delta(int stage) {
    if constexpr (kDropout) drop(step_in(stage));
    if constexpr (!kFolded) read_statistic<kMinusDelta>(stage, [&](int i, float x) { dp[i] += x; });
  }

  // tanh by way of an exponential: tanh.approx's error would be magnified by the cap.
  DEVICE void cap() {
    const float slope = __fdividef(2 * kLog2E * p.scale, p.softcap);
#pragma unroll
    for (int i = 0; i < kCount; ++i) s[i] = fmaf(rcp(1.f + ex2(s[i] * slope)), -2.f, 1.f);
  }

  DEVICE void differentiate_cap() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) dp[i] *= fmaf(-s[i], s[i], 1.f);
  }

  // Leaves log2(P).
  DEVICE void subtract_lse(int stage) {
    const float scale = kSoftcap ? p.softcap : p.scale;
    if constexpr (kFolded) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) s[i] *= scale * kLog2E;
    } else {
      read_statistic<kMinusLse>(stage, [&](int i, float x) {
        // A bias and lse may both be near the largest float. So they meet before the change of
        // base, and lse's rounding must not raise a weight above 1.
        s[i] = kBiased ? fminf(fmaf(s[i], scale, bias[i / 2 % 2]) + x, 0.f) * kLog2E
                       : fmaf(s[i], scale * kLog2E, x);
      });
    }
  }

  DEVICE void exponentiate() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) s[i] = ex2(s[i]);
  }

  // ptxas moves arithmetic past a wgmma, unless a branch that may change its results lies between
  // them. This one is never taken. It frees the scores' accumulators before dP needs its own.
  DEVICE void settle(int flags) {
    if (!(flags & kStop)) return;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCount; ++i) s[i] = 0.f;
  }

  // Clears what lies outside the band, and the keys that are masked or absent. Its branch
  // likewise keeps the exponentials ahead of the wait for dP.
  DEVICE void hide(int flags) {
    if (!hides(flags)) return;
    __syncwarp();  // Else the branch becomes selects, which every step would run.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!(seen >> (i / 2 % 2 * 16 + i / 4 * 2 + i % 2) & 1)) s[i] = 0.f;
    }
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

  DEVICE bool hides(int flags) const { return (kBanded && flags & kCrossed) || visible != 0xffff; }

  // A bit for each of the thread's 16 queries that is less than `limit` after its first.
  static DEVICE uint32_t queries_before(int limit) {
    const uint32_t n = min(max(limit, 0), kRows);
    return (1 << (n / 8 * 2 + min(n % 8, 2u))) - 1;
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
  uint32_t seen;     // A bit for each query that sees the thread's first key, then its second.
  float bias[2];
  uint32_t kept;
};

}  // namespace backward
