// The main loop that the GEMM kernels share: a ring of stages in shared memory, which TMA fills
// and wgmma empties. A stage is 64 of k, for kM rows of the input and then kN rows of the weights.
//
// The weights' tensor map (maps.py) shuffles each band of 32 rows such that a thread's accumulators
// are 8 neighbouring outputs, which it stores as 16 bytes with no trip through shared memory.
#pragma once

#include <opbuild/sm90/wgmma.cuh>

namespace spatial {

using namespace opbuild::sm90;

constexpr int kDepth = 64;      // Elements of k in a stage.
constexpr int kRowBytes = 128;  // The same in bytes.
constexpr int kBand = 32;       // Outputs that are shuffled together.

template <int M, int N, int KiB = 225>
struct Stages {
  static constexpr int kM = M, kN = N;
  static constexpr int kStageBytes = (M + N) * kRowBytes;
  static constexpr int kStages = KiB * 1024 / kStageBytes < 8 ? KiB * 1024 / kStageBytes : 8;
  static constexpr int kSharedBytes = kStages * (kStageBytes + 16) + 1024;
};

// One thread's place in the ring.
template <class T>
struct Ring {
  uint32_t base;
  int stage = 0, parity = 0;

  __device__ static Ring in_shared_memory() {
    extern __shared__ uint8_t shared[];
    // The swizzle repeats every 1024 bytes.
    return {(static_cast<uint32_t>(__cvta_generic_to_shared(shared)) + 1023) & ~1023u};
  }

  // For one thread to call, with the arrivals that fill a stage and that empty it.
  __device__ void init(int writers, int readers) const {
#pragma unroll
    for (int i = 0; i < T::kStages; ++i) {
      const Ring at = {base, i};
      mbarrier_init(at.full(), writers);
      mbarrier_init(at.empty(), readers);
    }
    fence_mbarrier_init();
  }

  __device__ uint32_t inputs() const { return base + stage * T::kStageBytes; }
  __device__ uint32_t weights() const { return inputs() + T::kM * kRowBytes; }
  __device__ uint32_t full() const { return base + T::kStages * T::kStageBytes + stage * 16; }
  __device__ uint32_t empty() const { return full() + 8; }
  __device__ void advance() {
    if (++stage == T::kStages) stage = 0, parity ^= 1;
  }
  __device__ void skip(int steps) {
    parity ^= (stage + steps) / T::kStages & 1;
    stage = (stage + steps) % T::kStages;
  }
};

// Waits for a stage, and starts one group of wgmmas on slices of 64 of its rows. Without `add`,
// they overwrite the sums.
template <class Number, class T, int kSlices>
__device__ void multiply_stage(const Ring<T>& ring, int first_slice, float (&sums)[kSlices][T::kN / 2],
                               bool add = true) {
  const uint64_t inputs = Descriptor<kRowBytes>(ring.inputs() + first_slice * 64 * kRowBytes).at(0);
  const uint64_t weights = Descriptor<kRowBytes>(ring.weights()).at(0);
  mbarrier_wait(ring.full(), ring.parity);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kDepth / 16; ++k) {
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      // A descriptor counts in 16 bytes.
      Wgmma<Number, T::kN>::ss(sums[s], inputs + s * 64 * kRowBytes / 16 + 2 * k, weights + 2 * k, add || k);
    }
  }
  wgmma_commit();
}

// Where in a slice's sums output j of a band is, for a thread's upper (0) or lower (1) row.
__device__ constexpr int sum_index(int row, int band, int j) { return 16 * band + j / 2 * 4 + row * 2 + j % 2; }

}  // namespace spatial
