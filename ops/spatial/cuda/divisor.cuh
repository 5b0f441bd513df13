// Divides numbers below 2^31 by a multiplication (Granlund and Montgomery). Finding a thread's
// place takes up to a dozen divisions, which would else delay its first load by half a microsecond.
#pragma once

#include <cstdint>

namespace spatial {

struct Divisor {
  int value;
  unsigned multiplier, shift;

  Divisor() = default;
  Divisor(int64_t by) : value(by), shift(0) {
    while ((int64_t{1} << shift) < by) ++shift;
    multiplier = (((uint64_t{1} << shift) - by) << 32) / by + 1;
  }
  __host__ __device__ operator int() const { return value; }

  __device__ int quotient(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }

  // Leaves the quotient in `n`, and returns the remainder.
  __device__ int peel(int& n) const {
    const int whole = n;
    n = quotient(whole);
    return whole - n * value;
  }
};

}  // namespace spatial
