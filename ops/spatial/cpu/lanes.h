// Eight floats at a time, read from and written to this build's element type.
#pragma once

#include <opbuild/half.h>
#include <opbuild/op.h>

#include <cstring>

namespace spatial {

using Element =
    std::conditional_t<ELEMENT_BITS == 32, float, std::conditional_t<BF16, opbuild::BFloat16, opbuild::Half>>;

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

// The first `count` lanes; the others, and all of a null pointer's, are zero.
template <class T>
inline Floats load(const T* base, int64_t at, int count) {
  Floats values = {};
  if (!base) return values;
  if constexpr (std::is_same_v<T, float>) {
    std::memcpy(&values, base + at, count * sizeof(T));
  } else {
    Shorts bits = {};
    std::memcpy(&bits, base + at, count * sizeof(T));
    if constexpr (BF16) return (Floats)(__builtin_convertvector(bits, Words) << 16);
#if defined(__F16C__) && defined(__AVX__)
    values = _mm256_cvtph_ps((__m128i)bits);
#else
    for (int i = 0; i < count; ++i) values[i] = base[at + i];
#endif
  }
  return values;
}

template <class T>
inline void store(T* base, int64_t at, int count, Floats values) {
  if constexpr (std::is_same_v<T, float>) {
    std::memcpy(base + at, &values, count * sizeof(T));
  } else if constexpr (BF16) {
    const Words words = (Words)values, rounded = (words + 0x7fff + (words >> 16 & 1)) >> 16;
    const Shorts bits = __builtin_convertvector(values == values ? rounded : Words{} + 0x7fc0, Shorts);
    std::memcpy(static_cast<void*>(base + at), &bits, count * sizeof(T));
  } else {
#if defined(__F16C__) && defined(__AVX__)
    const __m128i bits = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    std::memcpy(static_cast<void*>(base + at), &bits, count * sizeof(T));
#else
    for (int i = 0; i < count; ++i) base[at + i] = values[i];
#endif
  }
}

// Calls body(at, count) along a row. All calls but the last have a constant count.
template <class Body>
__attribute__((flatten)) inline void along(int64_t width, const Body& body) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) body(at, kLanes);
  if (at < width) body(at, static_cast<int>(width - at) % kLanes);
}

// The first `count` lanes, and zeros.
inline Floats only(int count, Floats v) {
  return Floats{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<float>(count) ? v : Floats{};
}

inline float total(Floats v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

// e to the x for x <= 0, to about one last place; zero where that would be subnormal.
inline Floats exp_of_negative(Floats x) {
  constexpr float kRound = 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const Floats shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts.
  Floats series = r * (1.f / 5040) + 1.f / 720;
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return x < -86.f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

// x * sigmoid(slope * x): SiLU at slope 1, CLIP's quick GELU at 1.702.
template <class Slope = float>
inline Floats swish(Floats x, Slope slope = 1.f) {
  const Floats small = exp_of_negative(x < 0.f ? slope * x : -slope * x);
  return (x < 0.f ? x * small : x) / (1.f + small);
}

// The normal tail is by Abramowitz and Stegun 26.2.17, good to 1e-7.
inline Floats gelu(Floats x) {
  const Floats t = 1.f / (1.f + 0.2316419f * (x < 0.f ? -x : x));
  const Floats series =
      t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
  const Floats tail = series * exp_of_negative(-0.5f * x * x);
  return x * (x > 0.f ? 1.f - tail : tail);
}

}  // namespace spatial
