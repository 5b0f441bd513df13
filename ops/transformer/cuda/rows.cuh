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

  // For the operands that may be fp32 in any build. The loads of all N packs start together.
  template <int N>
  __device__ void read(const Row& row, const int (&columns)[N], float (&values)[N][V]) const {
    V == 4 || is_float ? read_as<float>(row, columns, values) : read_as<Element>(row, columns, values);
  }
  __device__ void read(const Row& row, int column, float (&values)[V]) const {
    read<1>(row, {column}, reinterpret_cast<float (&)[1][V]>(values));
  }

  template <class T, int N>
  __device__ void read_as(const Row& row, const int (&columns)[N], float (&values)[N][V]) const {
    constexpr int kPart = 16 / sizeof(T);
#pragma unroll
    for (int i = 0; i < N * V; i += kPart) {
      const auto part = Pack<T, kPart>::load(at<T>(row) + columns[i / V] + i % V);
#pragma unroll
      for (int j = 0; j < kPart; ++j) values[i / V][i % V + j] = part[j];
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

// A warp's packs are neighbours, so a thread's lie at constant offsets.
__device__ inline int column_of(int pack) {
  return (threadIdx.x / 32 * 32 * kHeld + threadIdx.x % 32) * V + pack * 32 * V;
}

// Zeros past the row's end.
__device__ inline void load_row(Wide (&packs)[kHeld], const Operand& from, const Row& row, int first = 0) {
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = first + column_of(i);
    packs[i] = column < row.end ? Wide::load(from.at(row) + column) : Wide{};
  }
}

// A sum over the threads of a row. Every thread of the block must take part.
struct RowSum {
  // For each row of the block, an entry for each warp and zeros up to a multiple of four.
  using Shared = float4[kMaxThreads / 32 / 4];

  __device__ RowSum(Shared& shared) : quads_((blockDim.x + 127) / 128), parts_(shared + threadIdx.y * quads_) {
    if (threadIdx.x < 4 * quads_ && threadIdx.x >= blockDim.x / 32) entry(threadIdx.x) = 0.f;
  }

  // Another barrier must lie between two calls.
  __device__ float operator()(float value) const {
    value = warp_sum(value);
    if (threadIdx.x % 32 == 0) entry(threadIdx.x / 32) = value;
    __syncthreads();
    value = total(0);
#pragma unroll 1
    for (int quad = 1; quad < quads_; ++quad) value += total(quad);
    return value;
  }

 private:
  __device__ float& entry(int warp) const { return reinterpret_cast<float*>(parts_)[warp]; }
  __device__ float total(int quad) const {
    const float4 four = parts_[quad];
    return (four.x + four.y) + (four.z + four.w);
  }

  int quads_;
  float4* parts_;
};

}  // namespace transformer
