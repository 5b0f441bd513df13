// How each query's lse and delta travel from prepare_kernel to the warps that subtract them.
//
// The scores are transposed, so a thread needs the numbers of 16 queries, and reading those from
// shared memory beside the GEMMs takes a ninth of the time. So they are folded into the GEMMs: each
// is split exactly into three bf16 terms, and one more step multiplies those by ones.
#pragma once

#include "layout.cuh"

namespace backward {

// A row that is absent, or saw no key, has an lse of -inf and gets weights of 0.
DEVICE void leave_statistics(char* tile, int row, float lse, float delta, float scale) {
  if constexpr (kFolded) {
    // Not -inf, which the step for delta would multiply by 0.
    float rest[2] = {lse == -INFINITY ? -1e38f : -lse / scale, -delta}, terms[8] = {};
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      rest[i / 3] -= terms[i + i / 3] = float(__nv_bfloat16(rest[i / 3]));
    }
    Pack<__nv_bfloat16, 8>::round(terms).store(reinterpret_cast<__nv_bfloat16*>(tile) + 8 * row);
  } else {
    // Ordered so that a thread reads four of its queries at a time.
    float* to = reinterpret_cast<float*>(tile) + row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2;
    to[row % 2] = lse == -INFINITY ? -INFINITY : -lse * (kBiased ? 1.f : kLog2E);
    to[kRows + row % 2] = -delta;
  }
}

enum Statistic { kMinusLse, kMinusDelta };

// The first step of a GEMM, which sets each query's column of `d` to its statistic.
template <Statistic Which>
struct Fold {
  uint32_t ones[4];

  DEVICE Fold() {
    ones[0] = ones[1] = lane() % 4 / 2 == Which ? 0x3f803f80 : 0;
    ones[2] = ones[3] = 0;
    // They must be in place before the GEMM's fence.
    asm volatile("" : "+r"(ones[0]), "+r"(ones[1]), "+r"(ones[2]), "+r"(ones[3]));
  }

  DEVICE void start(float* d, int stage) const {
    // Rows of 16 bytes with no swizzle. The step's second 8 columns are the first again.
    const uint32_t tile = shared(kStatisticsAt + stage * kStatisticsBytes);
    Wgmma<__nv_bfloat16, kRows>::rs<0>(d, ones, uint64_t{128 >> 4} << 32 | tile >> 4, false);
  }
};

// Without folding: calls use(i, statistic) for each of the thread's elements.
template <Statistic Which, class Use>
DEVICE void read_statistic(int stage, Use use) {
  const uint32_t from = shared(kStatisticsAt + stage * kStatisticsBytes + Which * kRows * 4);
#pragma unroll
  for (int i = 0; i < kRows / 2; i += 8) {
    const float4 x = ld_shared(from + lane() % 4 * 16 + 8 * i);
    use(i, x.x), use(i + 1, x.y), use(i + 2, x.x), use(i + 3, x.y);
    use(i + 4, x.z), use(i + 5, x.w), use(i + 6, x.z), use(i + 7, x.w);
  }
}

}  // namespace backward
