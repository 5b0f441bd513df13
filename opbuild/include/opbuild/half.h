// 16-bit floats for CPU code. They convert to and from float, rounding to nearest even.
#pragma once

#include <cstdint>
#include <cstring>
#ifdef __F16C__
#include <immintrin.h>
#endif

namespace opbuild {

namespace detail {
template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
}  // namespace detail

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  BFloat16(float value) {
    const uint32_t word = detail::same_bits<uint32_t>(value);
    const bool is_nan = (word & 0x7fffffff) > 0x7f800000;
    bits = is_nan ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const { return detail::same_bits<float>(uint32_t{bits} << 16); }
};

struct Half {
  uint16_t bits;

  Half() = default;
#ifdef __F16C__
  Half(float value) : bits(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)) {}
  operator float() const { return _cvtsh_ss(bits); }
#else
  Half(float value) {
    const uint32_t word = detail::same_bits<uint32_t>(value), size = word & 0x7fffffff;
    // Adding 0.5, whose last place is 2^-24, rounds a small value to a multiple of that.
    const uint32_t small = detail::same_bits<uint32_t>(detail::same_bits<float>(size) + 0.5f);
    const uint32_t normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    bits = (word >> 16 & 0x8000) | (size > 0x7f800000    ? 0x7e00
                                    : size >= 0x47800000 ? 0x7c00
                                    : size >= 0x38800000 ? normal
                                                         : small - 0x3f000000);
  }
  operator float() const {
    const uint32_t size = bits & 0x7fff;
    const uint32_t word = size >= 0x7c00  ? size << 13 | 0x7f800000
                          : size >= 0x400 ? (size << 13) + kRebias
                                          : detail::same_bits<uint32_t>(size * 0x1p-24f);
    return detail::same_bits<float>(word | uint32_t{bits} >> 15 << 31);
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
#endif
};

}  // namespace opbuild
