// Attention for sm_90a: one persistent kernel, compiled once for each tiling (tiling.py).
//
// Tensors are [batch, head, row, column] with any strides that TMA accepts. A block
// has one warpgroup that loads (loaders.cuh) and up to four that compute 64 query rows each
// (consumer.cuh). Heads wider than 256 are split by columns over a pair of blocks.
//
// What bounds it: the exponentials for small heads, the tensor cores for middling ones, shared
// memory's bandwidth for paired ones, and latency when the keys fit one block.
#include "consumer.cuh"
#include "loaders.cuh"

namespace hopper {

// A multiprocessor has 512 registers for each thread of a warpgroup; the loaders give theirs up.
constexpr int kLoaderRegisters = kGroups == 2 ? 24 : 32;
constexpr int kConsumerRegisters = kGroups == 2 ? 240 : kGroups == 3 ? 160 : 112;

template <int Count>
DEVICE void init_pairs(int first, int readers) {
#pragma unroll
  for (int pair = first; pair < first + Count; ++pair) {
    mbarrier_init(full(pair), 1);
    mbarrier_init(empty(pair), readers);
  }
}

// Four warps: one each for the queries, the keys and the values, and one for the rest.
DEVICE void load(const Params& p, int role) {
  const int pairs = role == 1 ? kKeyPairs : kValuePairs;
  if (elect_one()) {
    prefetch_tensormap((&p.q)[role]);
    if (role == 0) {
      init_pairs<kQueryStages>(kQueryPairs, kWarps);
    } else if (role == 1 || (role == 2 && !kJoint)) {
      init_pairs<kStages>(pairs, twins() ? 2 * kWarps : kWarps);
    } else if (role == 3) {
      init_pairs<kDealerPair - kInboxPairs>(kInboxPairs, 1);
      init_pairs<kDealt>(kDealerPair, kJoint ? 2 : 3);
    }
    fence_mbarrier_init();
  }
  __syncwarp();
  // Without a dealer, a loader uses no barrier but those that it has set up itself.
  cluster_size() == 2 ? cluster_sync() : kDealt ? bar_sync(0, kThreads) : bar_arrive(0, kThreads);
  if constexpr (kGroups > 1) setmaxnreg_dec<kLoaderRegisters>();
  if (role == 0) {
    if (elect_one()) load_queries(p);
  } else if (role == 1 || (role == 2 && !kJoint)) {
    if (elect_one()) load_blocks(p, (&p.q)[role], role == 1 ? kKeysAt : kValuesAt, pairs);
  } else if (role == 3) {
    // In this order, so that the next kernel never overlaps any but this one.
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    if (kDealt && elect_one()) deal(p);
  }
}

__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ Params p) {
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    load(p, warp);
  } else {
    cluster_size() == 2 ? cluster_sync() : bar_sync(0, kThreads);
    if constexpr (kGroups > 1) setmaxnreg_inc<kConsumerRegisters>();
    Consumer(p, warp - 4).run();
  }
}

}  // namespace hopper

extern "C" __device__ const int kSharedBytes = hopper::kSharedBytes;
extern "C" __device__ const int kPartialBytes = hopper::kPartialVectors * sizeof(float4);
