// The element type of this build (-DELEMENT_BITS, -DBF16), and what every kernel does with it.
#pragma once

#include <opbuild/device/activations.cuh>
#include <opbuild/device/dependent.cuh>
#include <opbuild/device/dtypes.cuh>
#include <opbuild/device/math.cuh>

namespace spatial {

using namespace opbuild::device;

using Element = std::conditional_t<ELEMENT_BITS == 32, float, std::conditional_t<BF16, __nv_bfloat16, __half>>;
template <int V>
using Vec = Pack<Element, V>;

constexpr int kWide = 16 / sizeof(Element);  // Elements in the widest memory access.

// In the order of ACTIVATIONS in layout.py.
enum Activation : int { kNone, kSilu, kGelu, kQuickGelu, kGeglu };

__device__ inline float gelu(float x) {
  if constexpr (sizeof(Element) == 4) return 0.5f * x * (1.f + erff(x * 0.70710678f));
  // A minimax fit of log2 of the normal tail on [0, 6], which keeps falling beyond. It leaves the
  // result within 1e-6 of the exact GELU, in a third of erff's instructions.
  const float t = fabsf(x);
  const float high_terms = -0.052198146f + t * (0.00722465796f - t * 0.000492279619f);
  const float log_tail = -1.00000605f + t * (-1.15099581f + t * (-0.459563881f + t * high_terms));
  return fmaxf(x, 0.f) - t * ex2(log_tail);
}

__device__ inline float activate(float x, int activation) {
  if (activation == kGelu) return gelu(x);
  return activation == kNone ? x : swish(x, activation == kSilu ? 1.f : 1.702f);
}

}  // namespace spatial
