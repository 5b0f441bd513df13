#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

extern "C" __device__ const int kLow = -7;
extern "C" __constant__ const unsigned kHigh = 4000000000u;

extern "C" __global__ void scale(const float* x, float* out, float by, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] * by;
}

template <class T, int Step>
__global__ void fill(T* out, T value) {
  out[threadIdx.x * Step] = value;
}

__global__ void numbers(double* out, bool a, int8_t b, uint16_t c, int64_t d, uint64_t e, __half f,
                        __nv_bfloat16 g, double h) {
  const double all[] = {double(a), double(b), double(c), double(d),
                        double(e), float(f),  float(g),  h};
  for (int i = 0; i < 8; ++i) out[i] = all[i];
}

__global__ void pointers(const void* any, const float4* wide, const uint32_t* words,
                         const __half2* pairs) {}

struct Base {
  char tag;
};
struct Range {
  int begin, end;
};
struct Job : Base {
  double weight;
  Range ranges[2];
  int64_t* out;
};

__global__ void by_value(Job job) {
  *job.out = job.tag + job.weight * (job.ranges[0].end + job.ranges[1].begin);
}

namespace first {
__global__ void twin() {}
}  // namespace first
namespace second {
__global__ void __launch_bounds__(64) twin() {}
}  // namespace second

__global__ void reverse(float* x, int n) {
  extern __shared__ float held[];
  __shared__ float last;
  for (int i = threadIdx.x; i < n; i += blockDim.x) held[i] = x[i];
  if (threadIdx.x == 0) last = x[n - 1];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = i ? held[n - 1 - i] : last;
}

#if __CUDA_ARCH__ >= 900
__global__ void ranks(int* out) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(out[blockIdx.x]));
}

// Copies the 8 x 32 box at (row, 0) to out.
__global__ void load_box(const __grid_constant__ CUtensorMap map, float* out, int row) {
  __shared__ alignas(128) float box[256];
  __shared__ uint64_t barrier;
  const uint32_t to = __cvta_generic_to_shared(box), done = __cvta_generic_to_shared(&barrier);
  asm volatile(
      "mbarrier.init.shared.b64 [%1], 1; fence.proxy.async;"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 1024;"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%2, {0, %3}], [%1];"
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%1], 0; @!p bra again; }" ::
          "r"(to),
      "r"(done), "l"(&map), "r"(row)
      : "memory");
  for (int i = 0; i < 256; ++i) out[i] = box[i];
}
#endif
