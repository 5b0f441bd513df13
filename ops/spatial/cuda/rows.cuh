// Runs `body.at<V>(row, column, width)` for every pack of V elements of a [rows, width] matrix.
#pragma once

#include "launch.cuh"

namespace spatial {

struct Division {
  int64_t quotient;
  int remainder;
};

// 64-bit division costs several times more, and only enormous tensors need it.
__device__ inline Division divide(int64_t a, int b) {
  const int64_t quotient = a >> 32 ? a / b : static_cast<uint32_t>(a) / static_cast<uint32_t>(b);
  return {quotient, static_cast<int>(a - quotient * b)};
}

constexpr int kRowThreads = 256;

template <class Body, int V>
__global__ void __launch_bounds__(kRowThreads) rows_kernel(const Body body, int64_t count, int width) {
  const int64_t index = (int64_t{blockIdx.x} * kRowThreads + threadIdx.x) * V;
  const auto [row, column] = divide(index, width);
  await_inputs();
  if (index < count) body.template at<V>(row, column, width);
}

template <int V, class Body>
void over_packs(const Body& body, int64_t count, int width) {
  launch<rows_kernel<Body, V>>({ceil_div(count, V * kRowThreads), kRowThreads}, body, count, width);
}

template <class Body>
void over_rows(const Body& body, int64_t count, int width) {
  width % kWide ? over_packs<1>(body, count, width) : over_packs<kWide>(body, count, width);
}

}  // namespace spatial
