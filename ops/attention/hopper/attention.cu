// Attention for sm_90a: one persistent kernel, compiled once for each tiling (tiling.py).
//
// Tensors are [batch, head, row, column] with any strides that the copy engine accepts. A block
// has one warpgroup that loads (schedule.cuh) and up to four that compute 64 query rows each
// (consumer.cuh). Heads wider than 256 are split by columns over a pair of blocks.
//
// What bounds it: the exponentials for small heads, the tensor cores for middling ones, shared
// memory's bandwidth for paired ones, and latency when the keys fit one block.
#include <opbuild/op.h>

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
    barrier_init(full(pair), 1);
    barrier_init(empty(pair), readers);
  }
}

// Four warps: one each for the queries, the keys and the values, and one for the rest.
DEVICE void load(const Params& p, int role) {
  const int pairs = role == 1 ? kKeyPairs : kValuePairs;
  if (elected()) {
    prefetch_map((&p.q)[role]);
    if (role == 0) {
      init_pairs<kQueryStages>(kQueryPairs, kWarps);
    } else if (role == 1 || (role == 2 && !kJoint)) {
      init_pairs<kStages>(pairs, kWarps);
    } else if (role == 3) {
      init_pairs<kPairs - kInboxPairs>(kInboxPairs, 1);
    }
    publish_barriers();
  }
  __syncwarp();
  kPaired ? cluster_sync() : named_arrive(0, kThreads);
  if constexpr (kGroups > 1) shrink_registers<kLoaderRegisters>();
  if (role == 0) {
    if (elected()) load_queries(p);
  } else if (role == 1 || (role == 2 && !kJoint)) {
    if (elected()) load_blocks(p, (&p.q)[role], role == 1 ? kKeysAt : kValuesAt, pairs);
  } else if (role == 3) {
    // In this order, so that the next kernel never overlaps any but this one.
    wait_for_previous_kernel();
    let_next_kernel_start();
  }
}

__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ Params p) {
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    load(p, warp);
  } else {
    kPaired ? cluster_sync() : named_sync(0, kThreads);
    if constexpr (kGroups > 1) grow_registers<kConsumerRegisters>();
    Consumer(p, warp - 4).run();
  }
}

using opbuild::Tensor;

constexpr auto kType = BF16 ? opbuild::DType::BFloat16 : opbuild::DType::Float16;

void describe(CUtensorMap& map, const Tensor& x, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    OPBUILD_CUDA_CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                        cudaEnableDefault, nullptr));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[4], strides[3];
  for (int i = 0; i < 4; ++i) sizes[i] = x.size(3 - i);
  // The stride of a dimension of size 1 is arbitrary, and the driver checks it all the same.
  for (int i = 0; i < 3; ++i) strides[i] = sizes[i + 1] == 1 ? 16 : 2 * x.stride(2 - i);
  const cuuint32_t box[4] = {kPanel, cuuint32_t(box_rows), 1, 1}, every[4] = {1, 1, 1, 1};
  constexpr auto swizzle = kPanel == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                           : kPanel == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                          : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto attempt = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(x.data_ptr()), sizes,
                  strides, box, every, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {  // This is the thread's first use of the GPU.
    OPBUILD_CUDA_CHECK(cudaSetDevice(x.device_index()));
    result = attempt();
  }
  OPBUILD_CHECK(result == CUDA_SUCCESS,
                "the copy engine cannot address this tensor (driver error %d); make it contiguous",
                int(result));
}

void check(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out) {
  for (const Tensor* x : {&q, &k, &v, &out}) {
    OPBUILD_CHECK(x->dim() == 4 && x->dtype() == kType && x->numel() > 0 && x->stride(3) == 1,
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
  const int64_t tiles_per_head = (q.size(2) + kRows - 1) / kRows;
  const int64_t tiles = q.size(0) * q.size(1) * tiles_per_head;
  const int64_t blocks = (k.size(2) + kKeys - 1) / kKeys;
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
  p.key_blocks = Divisor::of(blocks);
  p.tiles_per_head = Divisor::of(tiles_per_head);
  p.heads = Divisor::of(q.size(1));
  p.heads_per_key_head = Divisor::of(q.size(1) / k.size(1));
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

void launch(const Params& p, int device) {
  static std::atomic<uint64_t> prepared_devices;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (!(prepared_devices & bit)) {
    OPBUILD_CUDA_CHECK(cudaFuncSetAttribute(
        attention_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    prepared_devices |= bit;
  }
  cudaLaunchAttribute attributes[2];
  // The set-up may overlap the end of the stream's previous kernel.
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {kCluster, 1, 1};
  const cudaLaunchConfig_t config{dim3(p.workers * kCluster), dim3(kThreads), kSharedBytes,
                                  opbuild::current_stream(),  attributes,     kPaired ? 2u : 1u};
  OPBUILD_CUDA_CHECK(cudaLaunchKernelEx(&config, attention_kernel, p));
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
  describe(p.q, q, kRows);
  describe(p.k, k, kKeys);
  describe(p.v, v, kKeys);
  describe(p.out, out, 16);
  launch(p, q.device_index());
}

}  // namespace hopper

OPBUILD_EXPORT_AS(attention, hopper::attention);
