// wgmma in fp16 and bf16: D[64, N] (+)= A[64, 16] B[16, N], for every N that the hardware has.
//
// Warp w of the group holds rows 16w to 16w + 15. With g = lane / 4 and c = 2 * (lane % 4):
//   d[4i], d[4i + 1]       row g,     columns 8i + c and 8i + c + 1
//   d[4i + 2], d[4i + 3]   row g + 8, the same columns
// Packing d[8t] to d[8t + 7] in pairs gives the A operand for columns 16t to 16t + 15, so one
// GEMM's result feeds the next without leaving its registers.
#pragma once

#include "ptx.cuh"

struct __half;
struct __nv_bfloat16;

namespace opbuild::sm90 {

// Before the first wgmma, and whenever ordinary code has touched its registers.
OPBUILD_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

OPBUILD_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int StillRunning>
OPBUILD_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillRunning) : "memory");
}

// wgmma writes its registers late. This stops the compiler moving a use across a wait.
template <int N>
OPBUILD_DEVICE void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// Describes a tile in shared memory whose rows are swizzled by their length: 32, 64 or 128 bytes.
// `panel_bytes` parts the panels of a transposed B that is wider than that.
template <int kRowBytes>
struct Descriptor {
  uint32_t low;

  OPBUILD_DEVICE explicit Descriptor(uint32_t address, int panel_bytes = 16)
      : low((address & 0x3ffff) >> 4 | (panel_bytes >> 4) << 16) {}

  OPBUILD_DEVICE uint64_t at(int offset) const {
    constexpr uint64_t swizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
    constexpr uint64_t eight_rows = 8 * kRowBytes >> 4;
    return swizzle << 62 | eight_rows << 32 | (low + (offset >> 4));
  }
};

// `ss` reads A and B from shared memory, and `rs` reads A from registers.
template <class T, int N>
struct Wgmma;

// An asm statement numbers its operands in its text, so each N needs its own list.
#define OPBUILD_D8(X) X(1) X(2) X(3)
#define OPBUILD_D16(X) OPBUILD_D8(X) X(4) X(5) X(6) X(7)
#define OPBUILD_D24(X) OPBUILD_D16(X) X(8) X(9) X(10) X(11)
#define OPBUILD_D32(X) OPBUILD_D24(X) X(12) X(13) X(14) X(15)
#define OPBUILD_D40(X) OPBUILD_D32(X) X(16) X(17) X(18) X(19)
#define OPBUILD_D48(X) OPBUILD_D40(X) X(20) X(21) X(22) X(23)
#define OPBUILD_D56(X) OPBUILD_D48(X) X(24) X(25) X(26) X(27)
#define OPBUILD_D64(X) OPBUILD_D56(X) X(28) X(29) X(30) X(31)
#define OPBUILD_D72(X) OPBUILD_D64(X) X(32) X(33) X(34) X(35)
#define OPBUILD_D80(X) OPBUILD_D72(X) X(36) X(37) X(38) X(39)
#define OPBUILD_D88(X) OPBUILD_D80(X) X(40) X(41) X(42) X(43)
#define OPBUILD_D96(X) OPBUILD_D88(X) X(44) X(45) X(46) X(47)
#define OPBUILD_D104(X) OPBUILD_D96(X) X(48) X(49) X(50) X(51)
#define OPBUILD_D112(X) OPBUILD_D104(X) X(52) X(53) X(54) X(55)
#define OPBUILD_D120(X) OPBUILD_D112(X) X(56) X(57) X(58) X(59)
#define OPBUILD_D128(X) OPBUILD_D120(X) X(60) X(61) X(62) X(63)
#define OPBUILD_D136(X) OPBUILD_D128(X) X(64) X(65) X(66) X(67)
#define OPBUILD_D144(X) OPBUILD_D136(X) X(68) X(69) X(70) X(71)
#define OPBUILD_D152(X) OPBUILD_D144(X) X(72) X(73) X(74) X(75)
#define OPBUILD_D160(X) OPBUILD_D152(X) X(76) X(77) X(78) X(79)
#define OPBUILD_D168(X) OPBUILD_D160(X) X(80) X(81) X(82) X(83)
#define OPBUILD_D176(X) OPBUILD_D168(X) X(84) X(85) X(86) X(87)
#define OPBUILD_D184(X) OPBUILD_D176(X) X(88) X(89) X(90) X(91)
#define OPBUILD_D192(X) OPBUILD_D184(X) X(92) X(93) X(94) X(95)
#define OPBUILD_D200(X) OPBUILD_D192(X) X(96) X(97) X(98) X(99)
#define OPBUILD_D208(X) OPBUILD_D200(X) X(100) X(101) X(102) X(103)
#define OPBUILD_D216(X) OPBUILD_D208(X) X(104) X(105) X(106) X(107)
#define OPBUILD_D224(X) OPBUILD_D216(X) X(108) X(109) X(110) X(111)
#define OPBUILD_D232(X) OPBUILD_D224(X) X(112) X(113) X(114) X(115)
#define OPBUILD_D240(X) OPBUILD_D232(X) X(116) X(117) X(118) X(119)
#define OPBUILD_D248(X) OPBUILD_D240(X) X(120) X(121) X(122) X(123)
#define OPBUILD_D256(X) OPBUILD_D248(X) X(124) X(125) X(126) X(127)

// clang-format off
#define OPBUILD_TEXT(i) ", %" #i
#define OPBUILD_OPERAND(i) , "+f"(d[i])
#define OPBUILD_MMA(N, TYPE) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {%0" OPBUILD_D##N(OPBUILD_TEXT) "}, "

// n0 to n6 are the numbers of the operands that follow the accumulators.
#define OPBUILD_WGMMA_OF(T, TYPE, N, n0, n1, n2, n3, n4, n5, n6)                              \
  template <>                                                                                 \
  struct Wgmma<T, N> {                                                                        \
    template <int TransposeA = 0, int TransposeB = 0>                                         \
    static OPBUILD_DEVICE void ss(float* d, uint64_t a, uint64_t b, bool add) {               \
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #n2 ", 0;\n" OPBUILD_MMA(N, TYPE)       \
                   "%" #n0 ", %" #n1 ", p, 1, 1, %" #n3 ", %" #n4 "; }"                       \
                   : "+f"(d[0]) OPBUILD_D##N(OPBUILD_OPERAND)                                 \
                   : "l"(a), "l"(b), "r"(int(add)), "n"(TransposeA), "n"(TransposeB));        \
    }                                                                                         \
    template <int TransposeB>                                                                 \
    static OPBUILD_DEVICE void rs(float* d, const uint32_t* a, uint64_t b, bool add) {        \
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #n5 ", 0;\n" OPBUILD_MMA(N, TYPE)       \
                   "{%" #n0 ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4 ", p, 1, 1, %" #n6 "; }" \
                   : "+f"(d[0]) OPBUILD_D##N(OPBUILD_OPERAND)                                 \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)),       \
                     "n"(TransposeB));                                                        \
    }                                                                                         \
  };
// clang-format on
#define OPBUILD_WGMMA(...) \
  OPBUILD_WGMMA_OF(__half, "f16", __VA_ARGS__) OPBUILD_WGMMA_OF(__nv_bfloat16, "bf16", __VA_ARGS__)

OPBUILD_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
OPBUILD_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
OPBUILD_WGMMA(24, 12, 13, 14, 15, 16, 17, 18)
OPBUILD_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
OPBUILD_WGMMA(40, 20, 21, 22, 23, 24, 25, 26)
OPBUILD_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
OPBUILD_WGMMA(56, 28, 29, 30, 31, 32, 33, 34)
OPBUILD_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
OPBUILD_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
OPBUILD_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
OPBUILD_WGMMA(88, 44, 45, 46, 47, 48, 49, 50)
OPBUILD_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
OPBUILD_WGMMA(104, 52, 53, 54, 55, 56, 57, 58)
OPBUILD_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
OPBUILD_WGMMA(120, 60, 61, 62, 63, 64, 65, 66)
OPBUILD_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
OPBUILD_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
OPBUILD_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
OPBUILD_WGMMA(152, 76, 77, 78, 79, 80, 81, 82)
OPBUILD_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
OPBUILD_WGMMA(168, 84, 85, 86, 87, 88, 89, 90)
OPBUILD_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
OPBUILD_WGMMA(184, 92, 93, 94, 95, 96, 97, 98)
OPBUILD_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
OPBUILD_WGMMA(200, 100, 101, 102, 103, 104, 105, 106)
OPBUILD_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
OPBUILD_WGMMA(216, 108, 109, 110, 111, 112, 113, 114)
OPBUILD_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
OPBUILD_WGMMA(232, 116, 117, 118, 119, 120, 121, 122)
OPBUILD_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
OPBUILD_WGMMA(248, 124, 125, 126, 127, 128, 129, 130)
OPBUILD_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace opbuild::sm90
