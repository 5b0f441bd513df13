// The passes of a transformer block that are not GEMMs: modulated LayerNorm, and the epilogues that a GEMM
// did not take. rows.cuh has the layout and the tiling.
//
// Bound: memory. A row is read once and written once, with fp32 in between; weights, modulations and
// angles come from the caches. A thread writes only what it has read, so a result may replace its input.
#include "rows.cuh"

namespace transformer {

struct Norm {
  Operand x, out, weight, bias, scale, shift;
  float eps;
};

__global__ void __launch_bounds__(kMaxThreads) modulate_kernel(const __grid_constant__ Group<Norm> group) {
  __shared__ float across_warps[3][kMaxThreads / 32];
  const Row row = group.row();
  const Norm& p = group.layers[row.layer];
  const float share = 1.f / group.width;
  await_inputs();

  Wide x[kHeld];
  load_row(x, p.x, row);
  float total = 0.f, squares = 0.f, drift = 0.f;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
#pragma unroll
    for (int j = 0; j < V; ++j) total += x[i][j];
  }
  const float mean = row_sum(total, across_warps[0]) * share;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (column_of(i) >= row.end) break;
#pragma unroll
    for (int j = 0; j < V; ++j) squares += (x[i][j] - mean) * (x[i][j] - mean), drift += x[i][j] - mean;
  }
  // The mean's own rounding shows only in fp32, as what the centred values add up to.
  drift = V == 4 ? row_sum(drift, across_warps[2]) * share : 0.f;
  const float variance = row_sum(squares, across_warps[1]) * share - drift * drift;
  const float scale = rsqrtf((variance < 0.f ? 0.f : variance) + p.eps);

#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = column_of(i);
    if (column >= row.end) break;
    float values[V];
#pragma unroll
    for (int j = 0; j < V; ++j) values[j] = (x[i][j] - mean - drift) * scale;
    const auto apply = [&](const Operand& operand, auto combine) {
      if (!operand) return;
      float other[V];
      operand.read(row, column, other);
#pragma unroll
      for (int j = 0; j < V; ++j) values[j] = combine(values[j], other[j]);
    };
    apply(p.weight, [](float y, float weight) { return y * weight; });
    apply(p.bias, [](float y, float bias) { return y + bias; });
    apply(p.scale, [](float y, float scale) { return y * scale + y; });
    apply(p.shift, [](float y, float shift) { return y + shift; });
    Wide::round(values).store(p.out.at(row) + column);
  }
}

// A norm spans the row, or a head. A head is a power of two of at most a warp's packs, so a thread
// meets the same place in every head.
struct Heads {
  Operand x, out, norm, rotary;
  int norm_size, head_size;
  float eps;
};

__global__ void __launch_bounds__(kMaxThreads) rms_rotary_kernel(const __grid_constant__ Group<Heads> group) {
  __shared__ float across_warps[kMaxThreads / 32];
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
    if (whole) total = row_sum(total, across_warps);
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
