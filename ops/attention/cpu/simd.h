// One vector of floats, and what the kernels do with it.
//
// LANES is 16 (AVX-512), 8 (AVX2, FMA, F16C) or 4 (any processor). The compiler's vector extension
// gives the arithmetic, so only what it cannot express well is written per instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if LANES == 16 && defined(__AVX512F__)
#define USE_AVX512 1
#include <immintrin.h>
#elif LANES == 8 && defined(__AVX2__)
#define USE_AVX2 1
#include <immintrin.h>
#elif LANES == 4 && defined(__SSE2__)
#define USE_SSE2 1
#include <emmintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace attention {

constexpr int kLanes = LANES;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Lanes = std::make_integer_sequence<int, kLanes>;

template <class Int>
constexpr Int ceil_div(Int n, Int step) {
  return (n + step - 1) / step;
}

constexpr int round_up(int n, int step) { return ceil_div(n, step) * step; }

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Vec load(const float* from) {
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

INLINE void store(float* to, Vec x) {
  // Not memcpy, which may alias anything and would make loops reload their bounds.
  using Unaligned = float __attribute__((vector_size(4 * LANES), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if USE_AVX512
  return _mm512_fmadd_ps(a, b, c);
#elif USE_AVX2
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// `b` where either is NaN.
INLINE Vec larger(Vec a, Vec b) {
#if USE_AVX512
  return _mm512_max_ps(a, b);
#elif USE_AVX2
  return _mm256_max_ps(a, b);
#elif USE_SSE2
  return _mm_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// e^x for x <= 0. NaN stays NaN. Below about 2^-96 the result is exactly zero, so a
// masked key weighs nothing and no product meets the slow path of denormal numbers.
INLINE Vec exp_nonpositive(Vec x) {
  constexpr float kLog2E = 1.44269504f;
  // Adding this rounds to an integer n, and leaves n + 96 in the low bits.
  constexpr float kRounder = 0x1.8p23f + 96;
  // Those bits as an exponent give 2^(n - 31), which the polynomial makes up for.
  constexpr float kGain = 0x1p31f;
  x = larger(splat(-96 / kLog2E), x);
  const Vec rounded = multiply_add(x, splat(kLog2E), splat(kRounder));
  const Vec f = multiply_add(x, splat(kLog2E), kRounder - rounded);
  // The minimax polynomial of 2^f on [-1/2, 1/2] that is exact at 0.
  Vec p = splat(kGain * 1.32647273e-3f);
  p = multiply_add(p, f, splat(kGain * 9.67151277e-3f));
  p = multiply_add(p, f, splat(kGain * 5.55073374e-2f));
  p = multiply_add(p, f, splat(kGain * 2.40222421e-1f));
  p = multiply_add(p, f, splat(kGain * 6.93146978e-1f));
  p = multiply_add(p, f, splat(kGain));
  return p * (Vec)((Bits)rounded << 23);
}

// Near zero, Lambert's continued fraction keeps the digits that 1 - e^-2x would lose.
INLINE Vec tanh(Vec x) {
  const Bits sign = (Bits)x & 0x80000000u;
  const Vec size = (Vec)((Bits)x ^ sign), e = exp_nonpositive(-2.0f * size), s = x * x;
  const Vec above = size < 1.0f ? size * ((s + 105.0f) * s + 945.0f) : 1.0f - e;
  const Vec below = size < 1.0f ? (15.0f * s + 420.0f) * s + 945.0f : 1.0f + e;
  return (Vec)((Bits)(above / below) ^ sign);
}

// Lane i of the result is lane Pick::of(i) of `a` followed by `b`.
template <class Pick, int... I>
INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::of(I)...);
#else
  return __builtin_shuffle(a, b, Bits{Pick::of(I)...});
#endif
}

// Interleaves the low or the high halves of each group of four lanes.
template <int High>
struct Interleave {
  static constexpr uint32_t of(int i) { return i % 2 * kLanes + i / 4 * 4 + High * 2 + i % 4 / 2; }
};

// Runs of Width lanes, from `a` and `b` in turn: the even runs of each, or the odd ones.
template <int Width, int Odd>
struct Runs {
  static constexpr uint32_t of(int i) {
    return (i & Width ? kLanes : 0) + (i & ~Width) + Odd * Width;
  }
};

// Transposes each 4x4 block: shuffles that stay within 128 bits are the cheap ones.
INLINE void transpose_quads(Vec (&x)[kLanes]) {
  UNROLL for (int i = 0; i < kLanes; i += 4) {
    const Vec a = shuffle<Interleave<0>>(x[i], x[i + 1], Lanes{});
    const Vec b = shuffle<Interleave<1>>(x[i], x[i + 1], Lanes{});
    const Vec c = shuffle<Interleave<0>>(x[i + 2], x[i + 3], Lanes{});
    const Vec d = shuffle<Interleave<1>>(x[i + 2], x[i + 3], Lanes{});
    x[i] = shuffle<Runs<2, 0>>(a, c, Lanes{});
    x[i + 1] = shuffle<Runs<2, 1>>(a, c, Lanes{});
    x[i + 2] = shuffle<Runs<2, 0>>(b, d, Lanes{});
    x[i + 3] = shuffle<Runs<2, 1>>(b, d, Lanes{});
  }
}

template <int Width = 4>
INLINE void transpose(Vec (&x)[kLanes]) {
  if constexpr (Width == 4) transpose_quads(x);
  if constexpr (Width < kLanes) {
    UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i & Width) continue;
      const Vec a = x[i], b = x[i + Width];
      x[i] = shuffle<Runs<Width, 0>>(a, b, Lanes{});
      x[i + Width] = shuffle<Runs<Width, 1>>(a, b, Lanes{});
    }
    transpose<2 * Width>(x);
  }
}

// Lane i of the result is the sum of the lanes of x[i]. Overwrites x.
template <int Width = kLanes / 2>
INLINE Vec sum_each(Vec (&x)[kLanes]) {
  UNROLL for (int i = 0; i < Width; ++i) {
    x[i] = shuffle<Runs<Width, 0>>(x[i], x[i + Width], Lanes{}) +
           shuffle<Runs<Width, 1>>(x[i], x[i + Width], Lanes{});
  }
  if constexpr (Width == 1) return x[0];
  else return sum_each<Width / 2>(x);
}

template <int Width>
struct Partner {
  static constexpr uint32_t of(int i) { return i ^ Width; }
};

// `combine` over all lanes, in every lane.
template <int Width = kLanes / 2, class Combine>
INLINE Vec across(Vec x, Combine combine) {
  x = combine(x, shuffle<Partner<Width>>(x, x, Lanes{}));
  if constexpr (Width == 1) return x;
  else return across<Width / 2>(x, combine);
}

}  // namespace attention
