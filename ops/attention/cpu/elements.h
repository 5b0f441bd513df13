// Moving tensor elements to and from vectors of floats. A bool reads as the bias that it means.
#pragma once

#include <opbuild/half.h>
#include <opbuild/op.h>

#include <algorithm>

#include "simd.h"

namespace attention {

using opbuild::BFloat16;
using opbuild::DType;
using opbuild::Half;

// A mask's byte, where any value but 0 attends.
struct Flag {
  uint8_t byte;
  operator float() const { return byte ? 0.0f : -kInfinity; }
};

template <class T>
INLINE Vec load(const T* from) {
  Vec x;
  for (int i = 0; i < kLanes; ++i) x[i] = from[i];
  return x;
}

template <class T>
INLINE void store(T* to, Vec x) {
  for (int i = 0; i < kLanes; ++i) to[i] = T(x[i]);
}

// The nearest bfloat16, ties to even, in the low half of each lane.
INLINE Bits round_to_bfloat16(Vec x) {
  const Bits bits = (Bits)x;
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
}

INLINE Vec bias_of_flags(Bits flags) { return (Vec)((Bits)(flags == 0) & (Bits)splat(-kInfinity)); }

#if USE_AVX512
INLINE Vec load(const Half* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((__m256i*)from)); }
INLINE Vec load(const BFloat16* from) {
  return (Vec)((Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((__m256i*)from)) << 16);
}
INLINE Vec load(const Flag* from) {
  return bias_of_flags((Bits)_mm512_cvtepu8_epi32(_mm_loadu_si128((__m128i*)from)));
}
INLINE void store(Half* to, Vec x) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void store(BFloat16* to, Vec x) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtepi32_epi16((__m512i)round_to_bfloat16(x)));
}
#elif USE_AVX2
INLINE Vec load(const Half* from) { return _mm256_cvtph_ps(_mm_loadu_si128((__m128i*)from)); }
INLINE Vec load(const BFloat16* from) {
  return (Vec)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((__m128i*)from)) << 16);
}
INLINE Vec load(const Flag* from) {
  return bias_of_flags((Bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64((__m128i*)from)));
}
INLINE void store(Half* to, Vec x) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void store(BFloat16* to, Vec x) {
  const __m256i wide = (__m256i)round_to_bfloat16(x);
  _mm_storeu_si128((__m128i*)to, _mm_packus_epi32(_mm256_castsi256_si128(wide),
                                                  _mm256_extracti128_si256(wide, 1)));
}
#endif

template <class T>
__attribute__((noinline)) Vec gather_slowly(const T* from, int64_t step, int count) {
  T elements[sizeof(Vec) / sizeof(T)] = {};
  for (int i = 0; i < count; ++i) elements[i] = from[i * step];
  Vec bits;
  std::memcpy(&bits, elements, sizeof bits);
  return bits;
}

// The bytes of `count` elements, `step` apart, and zeros after them.
template <class T>
INLINE Vec gather_bits(const T* from, int64_t step, int count) {
#if USE_AVX512
  if (step == 1) return (Vec)_mm512_maskz_loadu_epi8(~0ull >> (64 - count * sizeof(T)), from);
#endif
  return gather_slowly(from, step, count);
}

// `count` elements, `step` apart, and zeros after them.
template <class T>
INLINE Vec gather(const T* from, int64_t step, int count) {
  const Vec bits = gather_bits(from, step, std::min(count, kLanes));
  T elements[kLanes];
  std::memcpy(elements, &bits, sizeof elements);
  return load(elements);
}

// The vector that starts at element `first` of a row of `length` elements, `step` apart.
template <class T>
INLINE Vec load_part(const T* row, int64_t step, int first, int length) {
  if (step == 1 && first + kLanes <= length) return load(row + first);
  return gather(row + first * step, step, length - first);
}

template <class T>
__attribute__((noinline)) void store_few(T* to, Vec x, int count) {
  T elements[kLanes];
  store(elements, x);
#if USE_AVX512
  __m512i bits = {};
  std::memcpy(&bits, elements, sizeof elements);
  _mm512_mask_storeu_epi8(to, ~0ull >> (64 - count * sizeof(T)), bits);
#else
  std::copy_n(elements, count, to);
#endif
}

template <class T>
INLINE void store_part(T* row, int first, int length, Vec x) {
  if (first + kLanes <= length) return store(row + first, x);
  store_few(row + first, x, length - first);
}

// Calls `visit` with a value of the C++ type of a floating-point dtype.
template <class Visit>
INLINE void with_float_type(DType dtype, Visit visit) {
  if (dtype == DType::Float32) return visit(float{});
  if (dtype == DType::Float16) return visit(Half{});
  visit(BFloat16{});
}

template <class Visit>
INLINE void with_mask_type(DType dtype, Visit visit) {
  if (dtype == DType::Bool) return visit(Flag{});
  with_float_type(dtype, visit);
}

}  // namespace attention
