// The element type of this build (-DELEMENT_BITS, -DELEMENT_BRAIN), its vectors and activations.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace spatial {

#if ELEMENT_BITS == 32
using Element = float;
#elif ELEMENT_BRAIN
using Element = __nv_bfloat16;
#else
using Element = __half;
#endif

constexpr int kWide = 16 / sizeof(Element);  // Elements in the widest memory access.

// V neighbouring elements, moved by one instruction. Pairs are kept as words, because the
// compiler otherwise spends a register on each half.
template <int V>
struct alignas(V * sizeof(Element)) Pack {
  static constexpr bool kPaired = sizeof(Element) == 2 && V > 1;
  std::conditional_t<kPaired, uint32_t, Element> items[kPaired ? V / 2 : V];

  __device__ static Pack load(const Element* from) { return *reinterpret_cast<const Pack*>(from); }
  __device__ static Pack load_or_zero(const Element* from, int64_t at) { return from ? load(from + at) : Pack{}; }
  __device__ void store(Element* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  __device__ float operator[](int i) const {
    if constexpr (!kPaired) {
      return static_cast<float>(items[i]);
    } else if constexpr (ELEMENT_BRAIN) {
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
        pack.items[i] = static_cast<Element>(values[i]);
      } else if constexpr (ELEMENT_BRAIN) {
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

// In the order of ACTIVATIONS in reference.py.
enum Activation : int { kNone, kSilu, kGelu, kQuickGelu, kGeglu };

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr float kLog2E = 1.4426950408889634f;

// x * sigmoid(slope * x): SiLU at slope 1, CLIP's quick GELU at 1.702.
__device__ inline float swish(float x, float slope = 1.f) {
  return x * fast_reciprocal(1.f + fast_exp2(-kLog2E * slope * x));
}

__device__ inline float gelu(float x) {
  if constexpr (sizeof(Element) == 4) return 0.5f * x * (1.f + erff(x * 0.70710678f));
  // A minimax fit of log2 of the normal tail on [0, 6], which keeps falling beyond. It leaves the
  // result within 1e-6 of the exact GELU, in a third of erff's instructions.
  const float t = fabsf(x);
  const float high_terms = -0.052198146f + t * (0.00722465796f - t * 0.000492279619f);
  const float log_tail = -1.00000605f + t * (-1.15099581f + t * (-0.459563881f + t * high_terms));
  return fmaxf(x, 0.f) - t * fast_exp2(log_tail);
}

__device__ inline float activate(float x, int activation) {
  if (activation == kGelu) return gelu(x);
  return activation == kNone ? x : swish(x, activation == kSilu ? 1.f : 1.702f);
}

}  // namespace spatial
