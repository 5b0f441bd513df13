// Torch's 8-bit floats, for host and device code. They convert to and from float in software.
// On a GPU that converts them itself, the types of <cuda_fp8.h> are quicker.
#pragma once

#include "dtype.h"

namespace opbuild {

namespace detail {

// A sign, an exponent and kMantissa bits. kLargest and kNan are codes; kNan is 0x80 in the formats
// that have no negative zero. A value that rounds past kLargest becomes the code kOverflow.
template <DType kDType, int kMantissa, int kBias, uint8_t kLargest, uint8_t kOverflow, uint8_t kNan>
struct Float8 {
  static constexpr DType dtype = kDType;
  uint8_t bits;

  Float8() = default;
  OPBUILD_HOST_DEVICE Float8(float value) {
    const uint32_t word = same_bits<uint32_t>(value), size = word & 0x7fffffff;
    // Adding a number whose last place is the least subnormal rounds to a multiple of that.
    const uint32_t carrier = kRebias + ((kDropped + 1) << 23);
    const float sum = same_bits<float>(size) + same_bits<float>(carrier);
    const uint32_t half = (1u << (kDropped - 1)) - 1 + (size >> kDropped & 1);
    uint32_t code = size < kRebias + (1 << 23) ? same_bits<uint32_t>(sum) - carrier
                                               : (size - kRebias + half) >> kDropped;
    if (code > kLargest) code = size > 0x7f800000 ? kNan : kOverflow;
    bits = static_cast<uint8_t>(code == 0 && kNan == 0x80 ? 0 : code | (word >> 24 & 0x80));
  }
  OPBUILD_HOST_DEVICE operator float() const {
    const uint32_t size = bits & 0x7f;
    const float least = same_bits<float>(kRebias - ((kMantissa - 1) << 23));
    const uint32_t word = bits == kNan        ? 0x7fc00000
                          : size > kLargest   ? (size == kOverflow ? 0x7f800000 : 0x7fc00000)
                          : size >> kMantissa ? (size << kDropped) + kRebias
                                              : same_bits<uint32_t>(size * least);
    return same_bits<float>(word | uint32_t{bits} >> 7 << 31);
  }
  OPBUILD_ASSIGNMENTS_(Float8)

 private:
  static constexpr uint32_t kDropped = 23 - kMantissa, kRebias = (127 - kBias) << 23;
};

}  // namespace detail

using Float8_e4m3fn = detail::Float8<DType::Float8_e4m3fn, 3, 7, 0x7e, 0x7e, 0x7f>;
using Float8_e5m2 = detail::Float8<DType::Float8_e5m2, 2, 15, 0x7b, 0x7c, 0x7f>;
using Float8_e4m3fnuz = detail::Float8<DType::Float8_e4m3fnuz, 3, 8, 0x7f, 0x80, 0x80>;
using Float8_e5m2fnuz = detail::Float8<DType::Float8_e5m2fnuz, 2, 16, 0x7f, 0x80, 0x80>;

}  // namespace opbuild
