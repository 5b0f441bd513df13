// Where a thread's row lies, in a launch that serves several layers of one width.
//
// Layout: every operand is [batch, length, width] with strides of its own, zero where it is broadcast.
// Tiling: blockDim.x threads, whole warps, share a row, and each holds kHeld packs of it. A block has
// blockDim.y rows of one layer.
#pragma once

#include "../../spatial/cuda/element.cuh"

namespace transformer {

using namespace opbuild::device;
using spatial::Element;

// As in launchers.py.
constexpr int kHeld = 3;
constexpr int kLayers = 4;
constexpr int kMaxThreads = 1024;

constexpr int V = spatial::kWide;
using Wide = Pack<Element, V>;

struct Row {
  int layer, batch, token;
  int end;  // The width, or zero past the layer's last row.
};

struct Operand {
  char* data;
  int64_t batch_stride, token_stride;  // In bytes.
  bool is_float;

  __device__ explicit operator bool() const { return data; }

  template <class T = Element>
  __device__ T* at(const Row& row) const {
    return reinterpret_cast<T*>(data + row.batch * batch_stride + row.token * token_stride);
  }

  // For the operands that may be fp32 in any build.
  __device__ void read(const Row& row, int column, float (&values)[V]) const {
    if (V == 4 || is_float) {
#pragma unroll
      for (int part = 0; part < V; part += 4) {
        const auto four = Pack<float, 4>::load(at<float>(row) + column + part);
#pragma unroll
        for (int j = 0; j < 4; ++j) values[part + j] = four[j];
      }
    } else {
      const Wide pack = Wide::load(at(row) + column);
#pragma unroll
      for (int j = 0; j < V; ++j) values[j] = pack[j];
    }
  }
};

struct Span {
  int first_block, rows;
  Divisor length;
};

template <class Layer>
struct Group {
  Layer layers[kLayers];
  Span spans[kLayers];  // Those that are not used have no rows.
  int width;

  __device__ Row row() const {
    int layer = 0;
#pragma unroll
    for (int i = 1; i < kLayers; ++i) layer += spans[i].rows && spans[i].first_block <= blockIdx.x;
    const Span& span = spans[layer];
    int index = (blockIdx.x - span.first_block) * blockDim.y + threadIdx.y;
    const int end = index < span.rows ? width : 0, token = span.length.peel(index);
    return {layer, index, token, end};
  }
};

__device__ inline int column_of(int pack) { return (pack * blockDim.x + threadIdx.x) * V; }

// Zeros past the row's end.
__device__ inline void load_row(Wide (&packs)[kHeld], const Operand& from, const Row& row, int first = 0) {
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = first + column_of(i);
    packs[i] = column < row.end ? Wide::load(from.at(row) + column) : Wide{};
  }
}

// Every thread of the block must call it, and each call needs its own `across_warps`.
__device__ inline float row_sum(float value, float (&across_warps)[kMaxThreads / 32]) {
  value = warp_sum(value);
  const int warps = blockDim.x / 32, lane = threadIdx.x % 32;
  if (warps == 1) return value;
  float* const mine = across_warps + threadIdx.y * warps;
  if (lane == 0) mine[threadIdx.x / 32] = value;
  __syncthreads();
  value = 0.f;
#pragma unroll 1
  for (int warp = 0; warp < warps; ++warp) value += mine[warp];
  return value;
}

}  // namespace transformer
