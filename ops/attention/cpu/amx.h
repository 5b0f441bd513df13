// Intel's matrix unit (AMX), with eight tiles of 16 rows by 64 bytes.
//
// It is used from the AVX-512 build where the processor and the kernel allow it. A build that
// defines HAS_AMX beforehand brings its own versions of these functions.
#pragma once

#include "simd.h"

#if !defined(HAS_AMX) && USE_AVX512 && defined(__linux__) && \
    (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_AMX 1

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace attention::amx {

inline bool available() {
  static const bool granted = [] {
    constexpr unsigned kBFloat16AndTiles = 1u << 22 | 1u << 24;
    // Linux saves the tiles only for a process that asked: ARCH_REQ_XCOMP_PERM, XTILEDATA.
    constexpr long kRequest = 0x1023, kTileData = 18;
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
           (d & kBFloat16AndTiles) == kBFloat16AndTiles &&
           syscall(SYS_arch_prctl, kRequest, kTileData) == 0;
  }();
  return granted;
}

inline void begin() {
  static constexpr struct alignas(64) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
}

inline void end() { asm volatile("tilerelease"); }

// Not GCC's intrinsics, which do not tell the compiler that they touch memory.
template <int Tile>
INLINE void load(const float* from, int64_t row_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(Tile) : "memory");
}

template <int Tile>
INLINE void store(float* to, int64_t row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(row_bytes), "i"(Tile) : "memory");
}

template <int Tile>
INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

// C[m][n] += Σ_i A[m][i] · B[i][n], where an element of A or B is a pair of bfloat16.
template <int C, int A, int B>
INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
}

}  // namespace attention::amx
#endif
