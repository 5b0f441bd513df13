// The passes of a transformer block that are not GEMMs: modulated LayerNorm, and the epilogues that a GEMM
// did not take. rows.cuh has the layout and the tiling.
//
// Bound: memory. A row is read once and written once, with fp32 in between; weights, modulations and
// angles come from the caches. A thread writes only what it has read, so a result may replace its input.
#include "modulate.cuh"
#include "rows.cuh"

namespace transformer {

// A norm spans the row, or a head. A head is a power of two of at most a warp's packs, so a thread
// meets the same place in every head.
struct Heads {
  Operand x, out, norm, rotary;
  int norm_size, head_size;
  float eps;
};

__global__ void __launch_bounds__(kMaxThreads) rms_rotary_kernel(const __grid_constant__ Group<Heads> group) {
  __shared__ RowSum::Shared across_warps;
  const Row row = group.row();
  const Heads& p = group.layers[row.layer];
  const bool whole = p.norm_size == group.width;
  await_inputs();

  Wide x[kHeld];
  load_row(x, p.x, row);
  float angles[V], scales[kHeld] = {};
  if (p.rotary && row.end) p.rotary.read(row, column_of(0) & (p.head_size - 1), angles);
  if (p.norm) {
    float total = 0.f;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
#pragma unroll
      for (int j = 0; j < V; ++j) scales[i] += x[i][j] * x[i][j];
      total += scales[i];
    }
    if (whole) total = RowSum(across_warps)(total);
    for (int step = whole ? 0 : p.norm_size / V / 2; step; step /= 2) {
#pragma unroll
      for (float& part : scales) part += __shfl_xor_sync(~0u, part, step);
    }
    const float share = 1.f / p.norm_size;
#pragma unroll
    for (float& scale : scales) scale = rsqrtf((whole ? total : scale) * share + p.eps);
  }

#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = column_of(i);
    if (column >= row.end) break;
    float values[V];
    if (p.norm) p.norm.read(row, whole ? column : column & (p.norm_size - 1), values);
#pragma unroll
    for (int j = 0; j < V; ++j) values[j] = p.norm ? x[i][j] * scales[i] * values[j] : x[i][j];
    if (p.rotary) {
#pragma unroll
      for (int j = 0; j < V; j += 2) {
        const float even = values[j], odd = values[j + 1];
        values[j] = even * angles[j] - odd * angles[j + 1];
        values[j + 1] = even * angles[j + 1] + odd * angles[j];
      }
    }
    Wide::round(values).store(p.out.at(row) + column);
  }
}

struct Pointwise {
  Operand x, out, gate, residual;
  bool gelu;
};

// Rows of any width: blockIdx.y picks a stretch of it.
__global__ void __launch_bounds__(kMaxThreads) pointwise_kernel(const __grid_constant__ Group<Pointwise> group) {
  const Row row = group.row();
  const Pointwise& p = group.layers[row.layer];
  const int first = blockIdx.y * kHeld * blockDim.x * V;
  await_inputs();

  Wide x[kHeld], residual[kHeld] = {};
  load_row(x, p.x, row, first);
  if (p.residual) load_row(residual, p.residual, row, first);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = first + column_of(i);
    if (column >= row.end) break;
    float values[V];
    if (p.gelu) {
#pragma unroll
      for (int j = 0; j < V; ++j) values[j] = gelu_tanh(x[i][j]);
    } else {
      if (p.gate) p.gate.read(row, column, values);
#pragma unroll
      for (int j = 0; j < V; ++j) values[j] = x[i][j] * (p.gate ? values[j] : 1.f) + residual[i][j];
    }
    Wide::round(values).store(p.out.at(row) + column);
  }
}

}  // namespace transformer
