// Attention's backward for sm_90a: one persistent kernel between two small ones (passes.cuh),
// compiled once for each variant (tiling.py).
//
// A worker holds a block of keys while tiles of 64 queries stream past it. Two warpgroups
// accumulate dK and dV (keys.cuh), one computes dQ (queries.cuh), and a thread of the fourth
// schedules and loads (loader.cuh). They meet only at mbarriers, so the tensor cores work for some
// while others do their arithmetic.
//
// What bounds it: shared memory's bandwidth for wide heads, and a step's latency for narrow ones.
#include "keys.cuh"
#include "passes.cuh"
#include "queries.cuh"

extern "C" __device__ const int kSharedBytes = backward::kBytes;
extern "C" __device__ const int kThreads = backward::kThreads;
extern "C" __device__ const int kPassThreads = backward::kPassThreads;
extern "C" __device__ const int kPartialRows = backward::kPartialRows;
extern "C" __device__ const int kStatisticsBytes = backward::kStatisticsBytes;

namespace backward {

// Each thread starts with an equal number of registers.
template <int Count>
DEVICE void set_registers() {
  constexpr int kAtStart = 65536 / kThreads;
  static_assert(2 * KEY_REGISTERS + QUERY_REGISTERS + LOADER_REGISTERS <= 4 * kAtStart);
  if constexpr (Count > kAtStart) setmaxnreg_inc<Count>();
  if constexpr (Count < kAtStart) setmaxnreg_dec<Count>();
}

DEVICE void set_up(const Params& p) {
  if (threadIdx.x < kPairs) {
    const bool slot = threadIdx.x >= kSlotPairs;
    mbarrier_init(full(threadIdx.x), slot ? kKeys / 16 : 1);
    mbarrier_init(empty(threadIdx.x), slot ? 4 : kKeyWarps + 4);
    fence_mbarrier_init();
  } else if (threadIdx.x >= 32 && threadIdx.x < 32 + 6 + kOwned) {
    prefetch_tensormap((&p.q)[threadIdx.x - 32]);
  } else if (threadIdx.x == 64) {
    if constexpr (kPacked) griddepcontrol_wait();
    Loader::start(p);
  }
  await_inputs();
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads, 1) backward_kernel(const __grid_constant__ Params p) {
  const int warp = uniform(threadIdx.x / 32);
  set_up(p);
  if (warp < kKeyWarps) {
    set_registers<KEY_REGISTERS>();
    if constexpr (kParted) {
      warp < 4 ? KeyGroup<true, false>(p, warp).run() : KeyGroup<false, true>(p, warp).run();
    } else {
      KeyGroup<true, true>(p, warp).run();
    }
  } else if (warp < kKeyWarps + 4) {
    set_registers<QUERY_REGISTERS>();
    QueryGroup(p, warp - kKeyWarps).run();
  } else {
    set_registers<LOADER_REGISTERS>();
    if (warp == kKeyWarps + 4 && elect_one()) {
      Loader& loader = Loader::get();
      do loader.issue(p);
      while (loader.running());
    }
  }
}

}  // namespace backward
