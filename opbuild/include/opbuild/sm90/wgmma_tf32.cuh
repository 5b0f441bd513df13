// wgmma in TF32: D[64, N] (+)= A[64, 8] B[8, N], with D laid out as in wgmma.cuh.
// A step of k is 32 bytes here too. The operands are floats, whose last 13 bits are ignored.
#pragma once

#include "wgmma.cuh"

namespace opbuild::sm90 {

OPBUILD_DEVICE uint32_t round_to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// clang-format off
#define OPBUILD_WGMMA_TF32(N, n0, n1, n2)                                                   \
  template <>                                                                               \
  struct Wgmma<float, N> {                                                                  \
    static OPBUILD_DEVICE void ss(float* d, uint64_t a, uint64_t b, bool add) {             \
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #n2 ", 0;\n"                          \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k8.f32.tf32.tf32"                \
                   " {%0" OPBUILD_D##N(OPBUILD_TEXT) "}, %" #n0 ", %" #n1 ", p, 1, 1; }"    \
                   : "+f"(d[0]) OPBUILD_D##N(OPBUILD_OPERAND)                               \
                   : "l"(a), "l"(b), "r"(int(add)));                                        \
    }                                                                                       \
  };
// clang-format on

OPBUILD_WGMMA_TF32(32, 16, 17, 18)
OPBUILD_WGMMA_TF32(64, 32, 33, 34)
OPBUILD_WGMMA_TF32(96, 48, 49, 50)
OPBUILD_WGMMA_TF32(128, 64, 65, 66)
OPBUILD_WGMMA_TF32(160, 80, 81, 82)
OPBUILD_WGMMA_TF32(192, 96, 97, 98)
OPBUILD_WGMMA_TF32(224, 112, 113, 114)
OPBUILD_WGMMA_TF32(256, 128, 129, 130)

}  // namespace opbuild::sm90
