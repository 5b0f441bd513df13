// Attention for sm_90a: one persistent kernel, compiled once for each tiling (tiling.py).
//
// Tensors are [batch, head, row, column] with any strides that TMA accepts. A block
// has one warpgroup that loads (schedule.cuh) and up to four that compute 64 query rows each
// (consumer.cuh). Heads wider than 256 are split by columns over a pair of blocks.
//
// What bounds it: the exponentials for small heads, the tensor cores for middling ones, shared
// memory's bandwidth for paired ones, and latency when the keys fit one block.
#include <opbuild/device/launch.cuh>
#include <opbuild/sm90/tensor_map.cuh>

#include <atomic>
#include <chrono>
#include <cmath>

#include "consumer.cuh"
#include "schedule.cuh"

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
      init_pairs<kStages>(pairs, kWarps);
    } else if (role == 3) {
      init_pairs<kPairs - kInboxPairs>(kInboxPairs, 1);
    }
    fence_mbarrier_init();
  }
  __syncwarp();
  kPaired ? cluster_sync() : bar_arrive(0, kThreads);
  if constexpr (kGroups > 1) setmaxnreg_dec<kLoaderRegisters>();
  if (role == 0) {
    if (elect_one()) load_queries(p);
  } else if (role == 1 || (role == 2 && !kJoint)) {
    if (elect_one()) load_blocks(p, (&p.q)[role], role == 1 ? kKeysAt : kValuesAt, pairs);
  } else if (role == 3) {
    // In this order, so that the next kernel never overlaps any but this one.
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
  }
}

__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ Params p) {
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    load(p, warp);
  } else {
    kPaired ? cluster_sync() : bar_sync(0, kThreads);
    if constexpr (kGroups > 1) setmaxnreg_inc<kConsumerRegisters>();
    Consumer(p, warp - 4).run();
  }
}

using opbuild::Tensor;

CUtensorMap map_of(const Tensor& x, cuuint32_t box_rows) {
  cuuint64_t sizes[4], strides[3];
  for (int i = 0; i < 4; ++i) sizes[i] = x.size(3 - i);
  // The stride of a dimension of size 1 is arbitrary, and the driver checks it all the same.
  for (int i = 0; i < 3; ++i) strides[i] = sizes[i + 1] == 1 ? 16 : 2 * x.stride(2 - i);
  return tensor_map<4>(x.data_ptr(), sizes, strides, {kPanel, box_rows, 1, 1}, {1, 1, 1, 1},
                       CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

void check(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out) {
  for (const Tensor* x : {&q, &k, &v, &out}) {
    OPBUILD_CHECK(x->dim() == 4 && x->dtype() == opbuild::dtype_of<Element>() && x->numel() > 0 &&
                      x->stride(3) == 1,
                  "expected non-empty [B, H, S, D] tensors of " ELEMENT " with unit stride in D");
  }
  for (int i = 0; i < 4; ++i) {
    OPBUILD_CHECK(out.size(i) == q.size(i) && v.size(i) == k.size(i),
                  "out must have the shape of q, and v that of k");
  }
  OPBUILD_CHECK(k.size(0) == q.size(0) && q.size(1) % k.size(1) == 0 && k.size(3) == q.size(3),
                "k must have the batch and head size of q, and a divisor of its heads");
  OPBUILD_CHECK(q.size(3) <= kCluster * kWidth, "this variant takes head sizes up to %d",
                kCluster * kWidth);
}

void divide_work(Params& p, const Tensor& q, const Tensor& k, int64_t workers,
                 int64_t shared_tiles) {
  const int64_t tiles_per_head = ceil_div(q.size(2), kRows);
  const int64_t tiles = q.size(0) * q.size(1) * tiles_per_head;
  const int64_t blocks = ceil_div(k.size(2), kKeys);
  const int64_t shared_blocks = shared_tiles * blocks;
  constexpr int64_t kLimit = 1 << 30;
  OPBUILD_CHECK(
      tiles < kLimit && shared_blocks < kLimit && q.size(2) < kLimit && k.size(2) < kLimit,
      "too many rows for one launch; split the batch");
  OPBUILD_CHECK(shared_tiles >= 0 && shared_tiles <= tiles && workers >= 1 &&
                    workers <= (shared_tiles ? shared_blocks : tiles),
                "every worker needs a task");
  OPBUILD_CHECK(!p.causal || shared_tiles == 0 || blocks == 1, "causal tiles cannot be split");
  p.key_count = int(k.size(2));
  p.key_blocks = blocks;
  p.tiles_per_head = tiles_per_head;
  p.heads = q.size(1);
  p.heads_per_key_head = q.size(1) / k.size(1);
  p.tiles = int(tiles);
  p.workers = int(workers);
  p.shared_tiles = int(shared_tiles);
  p.share = int(shared_blocks / workers);
  p.longer_shares = int(shared_blocks % workers);
  p.run = p.causal && tiles > workers && tiles > 2 * (workers - 1) ? 2 : 1;
}

// Never zero, and as unlike any data as 63 random bits are.
uint64_t fresh_token() {
  static std::atomic<uint64_t> state(std::chrono::steady_clock::now().time_since_epoch().count());
  uint64_t x = state += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  return (x ^ x >> 32) | 1;
}

int64_t scratch_bytes(int64_t workers) {
  return workers * kCluster * kWarps * (kPartialVectors * sizeof(float4) + sizeof(uint64_t));
}

void run(const Params& p, int device) {
  static std::atomic<uint64_t> prepared_devices;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (!(prepared_devices & bit)) {
    OPBUILD_CUDA_CHECK(cudaFuncSetAttribute(
        attention_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    prepared_devices |= bit;
  }
  launch(attention_kernel, true, {p.workers * kCluster, kThreads, kCluster, kSharedBytes}, p);
}

void attention(Tensor q, Tensor k, Tensor v, opbuild::MutableTensor out,
               std::optional<opbuild::MutableTensor> scratch, double scale, bool causal,
               int64_t workers, int64_t shared_tiles) {
  check(q, k, v, out);
  Params p{};
  p.scale = float(scale * M_LOG2E);
  OPBUILD_CHECK(std::isnormal(p.scale) && p.scale > 0, "the scale must be positive and finite");
  p.causal = causal;
  divide_work(p, q, k, workers, shared_tiles);
  if (p.key_blocks.value > 1 && (p.longer_shares || p.share % p.key_blocks.value)) {
    OPBUILD_CHECK(scratch && scratch->is_contiguous() && uintptr_t(scratch->data_ptr()) % 16 == 0 &&
                      scratch->numel() * scratch->element_size() >= scratch_bytes(workers),
                  "split keys need %lld bytes of aligned scratch",
                  (long long)scratch_bytes(workers));
    p.partials = static_cast<float4*>(scratch->data_ptr());
    p.flags =
        reinterpret_cast<uint64_t*>(p.partials + workers * kCluster * kWarps * kPartialVectors);
    p.token = fresh_token();
  }
  p.q = map_of(q, kRows);
  p.k = map_of(k, kKeys);
  p.v = map_of(v, kKeys);
  p.out = map_of(out, 16);
  run(p, q.device_index());
}

}  // namespace hopper

OPBUILD_EXPORT_AS(attention, hopper::attention);
