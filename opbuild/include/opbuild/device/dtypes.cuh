// Vectors of fp32, fp16 and bf16 values that one instruction moves.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace opbuild::device {

// V neighbouring elements. Pairs are kept as words, because the compiler otherwise spends a
// register on each half.
template <class T, int V>
struct alignas(V * sizeof(T)) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && V > 1;
  static constexpr bool kBf16 = std::is_same_v<T, __nv_bfloat16>;
  std::conditional_t<kPaired, uint32_t, T> items[kPaired ? V / 2 : V];

  __device__ static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  __device__ static Pack load_or_zero(const T* from, int64_t at) {
    return from ? load(from + at) : Pack{};
  }
  __device__ void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  __device__ float operator[](int i) const {
    if constexpr (!kPaired) {
      return static_cast<float>(items[i]);
    } else if constexpr (kBf16) {
      return __uint_as_float(i % 2 ? items[i / 2] & 0xffff0000u : items[i / 2] << 16);
    } else {
      const __half2 pair = reinterpret_cast<const __half2&>(items[i / 2]);
      return i % 2 ? __high2float(pair) : __low2float(pair);
    }
  }

  __device__ static Pack round(const float (&values)[V]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < (kPaired ? V / 2 : V); ++i) {
      if constexpr (!kPaired) {
        pack.items[i] = static_cast<T>(values[i]);
      } else if constexpr (kBf16) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
        pack.items[i] = reinterpret_cast<const uint32_t&>(pair);
      } else {
        const __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
        pack.items[i] = reinterpret_cast<const uint32_t&>(pair);
      }
    }
    return pack;
  }
};

}  // namespace opbuild::device
