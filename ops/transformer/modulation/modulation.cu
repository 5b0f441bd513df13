// Many linear layers of one input of a few rows: a step's modulations.
//
// Layout: x is [row, k], each weight is [n, k], and the results stand side by side in [row, n].
// Tiling: a block has 16 outputs of up to 8 rows, and its warps take turns along k. A thread loads
// 16 bytes and hands them to mma as they are: k is then out of order, but alike in both operands.
// Bound: reading the weights from memory.
#include "../../spatial/cuda/element.cuh"

namespace modulation {

using namespace spatial;

constexpr int kOutputs = 16, kRows = 8, kSlots = 64;  // As in launch.py.
constexpr int kWarps = 4, kLoads = 4, kQuadDepth = 4 * kWide;

struct Layer {
  const Element *weight, *bias;
  int first_tile, first_output, width;
};

struct Layers {
  Layer at[kSlots];  // Those that are unused start after the last tile.
};

__device__ inline void mma(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                           uint32_t b1) {
#if BF16
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
#else
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
#endif
  asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Weights are read once, so they leave the caches first.
__device__ inline uint4 stream(const Element* from) {
  uint4 x;
  asm volatile("ld.global.cs.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(from));
  return x;
}

__global__ void __launch_bounds__(32 * kWarps) modulation_kernel(const Element* x, Element* out, int rows, int depth,
                                                                 int outputs, const __grid_constant__ Layers layers) {
#if __CUDA_ARCH__ >= 800  // A build for older GPUs too must compile, but they never launch it.
  const unsigned groups = (rows + kRows - 1) / kRows;
  const int tile = blockIdx.x / groups, first_row = blockIdx.x % groups * kRows;
  int index = 0;
#pragma unroll
  for (int step = kSlots / 2; step; step /= 2) {
    if (layers.at[index + step].first_tile <= tile) index += step;
  }
  const Layer& layer = layers.at[index];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first = (tile - layer.first_tile) * kOutputs;
  // Past the end, the last row is read again and its sums are dropped.
  const Element* upper = layer.weight + int64_t{min(first + lane / 4, layer.width - 1)} * depth;
  const Element* lower = layer.weight + int64_t{min(first + lane / 4 + 8, layer.width - 1)} * depth;
  const Element* input = x + int64_t{min(first_row + lane / 4, rows - 1)} * depth;
  await_inputs();

  float sums[4] = {};
#pragma unroll 1
  for (int k0 = warp * kLoads * kQuadDepth; k0 < depth; k0 += kWarps * kLoads * kQuadDepth) {
    uint4 a[kLoads] = {}, b[kLoads] = {}, c[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int k = k0 + i * kQuadDepth + lane % 4 * kWide;
      if (k >= depth) continue;
      a[i] = stream(upper + k), b[i] = stream(lower + k);
      c[i] = *reinterpret_cast<const uint4*>(input + k);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      mma(sums, a[i].x, b[i].x, a[i].y, b[i].y, c[i].x, c[i].y);
      mma(sums, a[i].z, b[i].z, a[i].w, b[i].w, c[i].z, c[i].w);
    }
  }

  __shared__ float parts[kWarps][kRows][kOutputs + 4];
#pragma unroll
  for (int i = 0; i < 4; ++i) parts[warp][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[i];
  __syncthreads();
  static_assert(kRows * kOutputs == 32 * kWarps);
  const int row = threadIdx.x / kOutputs, n = threadIdx.x % kOutputs;
  if (first_row + row >= rows || first + n >= layer.width) return;
  float total = Vec<1>::load_or_zero(layer.bias, first + n)[0];
#pragma unroll
  for (const auto& part : parts) total += part[row][n];
  Element* const to = out + int64_t{first_row + row} * outputs + layer.first_output;
  Vec<1>::round({total}).store(to + first + n);
#endif
}

}  // namespace modulation

extern "C" __device__ const int kThreads = 32 * modulation::kWarps;
