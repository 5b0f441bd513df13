// LayerNorm with a scale and a shift.
//
// Tiling: a block takes every n-th token of a sequence, a row at a time, so a thread works out its columns'
// gain and offset once. Its packs of the next rows are meanwhile on their way to slots of its own in
// shared memory. The variance is taken around the mean.
#pragma once

#include <opbuild/device/async_copy.cuh>

#include "rows.cuh"

namespace transformer {

// As in launchers.py.
constexpr int kStages = 3;
constexpr int kMaxNormThreads = 512;

constexpr int kPackStep = 32 * sizeof(Wide);

struct Norm {
  Operand x, out, weight, bias, scale, shift;
  float eps;
  int length;  // A sequence's tokens. The group's span counts its blocks in their place.
};

// y * gain + offset is the norm's own weight and bias, and then the modulation.
struct Affine {
  using Values = float[kHeld][V];
  Values gain, offset;

  __device__ void read(const Norm& p, const Row& row) {
    const auto each = [&](const Operand& operand, auto use) {
      if (!operand) return;
      int columns[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) columns[i] = min(column_of(i), row.end - V);
      Values values;
      operand.read(row, columns, values);
#pragma unroll
      for (int i = 0; i < kHeld * V; ++i) use(gain[i / V][i % V], offset[i / V][i % V], values[i / V][i % V]);
    };
#pragma unroll
    for (int i = 0; i < kHeld * V; ++i) gain[i / V][i % V] = 1.f, offset[i / V][i % V] = 0.f;
    each(p.scale, [](float& gain, float&, float scale) { gain += scale; });
    each(p.shift, [](float&, float& offset, float shift) { offset = shift; });
    each(p.bias, [](float& gain, float& offset, float bias) { offset += bias * gain; });
    each(p.weight, [](float& gain, float&, float weight) { gain *= weight; });
  }
};

__global__ void __launch_bounds__(kMaxNormThreads) modulate_kernel(const __grid_constant__ Group<Norm> group) {
  extern __shared__ Wide slots[];  // [warp, stage, pack, lane]
  __shared__ RowSum::Shared across_warps[3];
  const RowSum sum_values(across_warps[0]), sum_squares(across_warps[1]), sum_drift(across_warps[2]);
  Row row = group.row();
  const Norm& p = group.layers[row.layer];
  const Divisor step = group.spans[row.layer].length;
  const int tokens = step.quotient(p.length - row.token + step - 1);
  const bool by_token = p.scale.token_stride | p.shift.token_stride;
  const int held = (row.end - column_of(0) + 32 * V - 1) / (32 * V);  // This thread's packs inside the row.
  const float share = 1.f / group.width;
  const char* from = p.x.at<char>(row) + column_of(0) * sizeof(Element);
  char* to = p.out.at<char>(row) + column_of(0) * sizeof(Element);
  Wide* const mine = slots + threadIdx.x / 32 * kStages * kHeld * 32 + threadIdx.x % 32;
  const auto slot = [&](int stage, int pack) { return mine + (stage * kHeld + pack) * 32; };
  const auto fetch = [&](int token, int stage) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (token < tokens && i < held) cp_async(slot(stage, i), from + i * kPackStep);
    }
    cp_async_commit();
    from += step * p.x.token_stride;
  };
  await_inputs();

#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) fetch(stage, stage);
  Affine affine;
#pragma unroll 1
  for (int token = 0, stage = 0; token < tokens; ++token, row.token += step, to += step * p.out.token_stride) {
    if (token == 0 || by_token) affine.read(p, row);
    cp_async_wait<kStages - 1>();
    float values[kHeld][V], totals[kHeld] = {};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const Wide x = i < held ? *slot(stage, i) : Wide{};
#pragma unroll
      for (int j = 0; j < V; ++j) totals[i] += values[i][j] = x[j];
      if (i) totals[0] += totals[i];
    }
    const float mean = sum_values(totals[0]) * share;
    fetch(token + kStages, stage);
    stage = stage + 1 == kStages ? 0 : stage + 1;

    float squares = 0.f, drift = 0.f;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      float part = 0.f, rest = 0.f;
#pragma unroll
      for (int j = 0; j < V; ++j) values[i][j] -= mean, part += values[i][j] * values[i][j], rest += values[i][j];
      if (i < held) squares += part, drift += rest;
    }
    // The mean's own rounding shows only in fp32, as what the centred values add up to.
    drift = V == 4 ? sum_drift(drift) * share : 0.f;
    const float variance = sum_squares(squares) * share - drift * drift;
    const float scale = rsqrtf((variance < 0.f ? 0.f : variance) + p.eps);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
#pragma unroll
      for (int j = 0; j < V; ++j) {
        values[i][j] = (values[i][j] - drift) * scale * affine.gain[i][j] + affine.offset[i][j];
      }
      if (i < held) Wide::round(values[i]).store(reinterpret_cast<Element*>(to + i * kPackStep));
    }
  }
}

}  // namespace transformer
