// The inference kernels on CUDA. All are bound by memory bandwidth: each element is read once and
// written once, 16 bytes to a thread where sizes and addresses allow, else one element.
#include <opbuild/device/dtypes.cuh>

#include "../workspace/copy_cuda.cuh"
#include "rotation.h"

using namespace opbuild;
using device::Pack;
using inference::Rotation;
using workspace::kThreads;

constexpr double kTurnsPerRadian = 0.15915494309189535;

// The pack at `column` of a head, turned. `angles` holds each pair's (cos, sin).
template <class T, int N>
__device__ Pack<T, N> turn(const T* head, int column, const float2* angles, const Rotation& p) {
  using Packed = Pack<T, N>;
  const Packed x = Packed::load(head + column);
  const int pairs = p.rotary_dim / 2;
  float out[N];
  if (p.interleaved) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float other = N > 1 ? x[(i ^ 1) % N] : float(head[column ^ 1]);
      const float2 angle = angles[(column + i) / 2];
      out[i] = x[i] * angle.x + ((column + i) & 1 ? other : -other) * angle.y;
    }
  } else {
    const bool second = column >= pairs;
    const int pair = second ? column - pairs : column;
    const Packed others = Packed::load(head + (second ? pair : pair + pairs));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float other = others[i];
      const float2 angle = angles[pair + i];
      out[i] = x[i] * angle.x + (second ? other : -other) * angle.y;
    }
  }
  return Packed::round(out);
}

// blockIdx.x takes tokens. A block finds its token's angles once, and all heads share them.
template <class T, int N>
__global__ void __launch_bounds__(kThreads) rotate_tokens(const __grid_constant__ Rotation p) {
  using Packed = Pack<T, N>;
  extern __shared__ float2 angles[];
  const int64_t first_row = p.place.first_row();
  const unsigned packs = p.size / N, total = (first_row < 0 ? p.heads : p.all_heads()) * packs;
  for (int64_t token = blockIdx.x; token < p.batch * p.place.tokens; token += gridDim.x) {
    const int64_t b = token / p.place.tokens, t = token - b * p.place.tokens;
    for (int pair = threadIdx.x; pair < p.rotary_dim / 2; pair += kThreads) {
      const double turns = p.position(b, t, first_row) * p.frequency(pair) * kTurnsPerRadian;
      sincospif(2 * float(turns - rint(turns)), &angles[pair].y, &angles[pair].x);
    }
    __syncthreads();
    for (unsigned i = blockIdx.y * kThreads + threadIdx.x; i < total; i += gridDim.y * kThreads) {
      const int head = i / packs, column = i % packs * N;
      const T* x = reinterpret_cast<const T*>(p.qkv.at(b, head, t));
      Packed out;
      if (first_row < 0) {
        memset(&out, 0xff, sizeof out);  // NaN in every float type.
      } else if (column < p.turned(head)) {
        out = turn<T, N>(x, column, angles, p);
      } else {
        out = Packed::load(x + column);
      }
      out.store(reinterpret_cast<T*>(p.destination(b, head, t, first_row)) + column);
    }
    __syncthreads();
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    scale_columns(const int8_t* weight, int64_t stride, const T* absmax, T* out, uint64_t packs,
                  uint64_t total) {
  for (uint64_t i = uint64_t{blockIdx.x} * kThreads + threadIdx.x; i < total;
       i += uint64_t{gridDim.x} * kThreads) {
    const uint64_t row = i / packs, pack = i - row * packs;
    const auto levels = Pack<int8_t, N>::load(weight + row * stride + pack * N);
    const auto range = Pack<T, N>::load(absmax + pack * N);
    float values[N];
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = levels[j] * (range[j] * (1.f / 127));
    Pack<T, N>::round(values).store(out + i * N);
  }
}
