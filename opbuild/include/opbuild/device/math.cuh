// Fast arithmetic, and reductions within a warp.
#pragma once

#include <cstdint>

#define OPBUILD_DEVICE __device__ __forceinline__

namespace opbuild::device {

OPBUILD_DEVICE float ex2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

OPBUILD_DEVICE float rcp(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Over aligned runs of `lanes` threads, a power of two. Each of them gets the result.
OPBUILD_DEVICE float warp_sum(float x, int lanes = 32) {
  for (int step = lanes / 2; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

OPBUILD_DEVICE float warp_max(float x, int lanes = 32) {
  for (int step = lanes / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

// Divides numbers below 2^31 by a multiplication (Granlund and Montgomery). Finding a thread's
// place takes up to a dozen divisions, which would else delay its first load by half a microsecond.
struct Divisor {
  int value;
  unsigned multiplier, shift;

  __device__ operator int() const { return value; }

  __device__ int quotient(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }

  // Leaves the quotient in `n`, and returns the remainder.
  __device__ int peel(int& n) const {
    const int whole = n;
    n = quotient(whole);
    return whole - n * value;
  }
};

}  // namespace opbuild::device
