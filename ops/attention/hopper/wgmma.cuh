// Warpgroup matrix products: D[64, N] (+)= A[64, 16] B[16, N], for every N that the hardware has.
//
// Warp w of the group holds rows 16w to 16w + 15. With g = lane / 4 and c = 2 * (lane % 4):
//   d[4i], d[4i + 1]       row g,     columns 8i + c and 8i + c + 1
//   d[4i + 2], d[4i + 3]   row g + 8, the same columns
// Packing d[8t] to d[8t + 7] in pairs gives the A operand for columns 16t to 16t + 15, so one
// product's result feeds the next without leaving its registers.
#pragma once

#include "ptx.cuh"

namespace hopper {

// Before the first product, and whenever ordinary code has touched a product's registers.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int StillRunning>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillRunning) : "memory");
}

// Products write their registers late. This stops the compiler moving a use across a wait.
template <int N>
DEVICE void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
struct Product;

// An asm statement numbers its operands in its text, so each N needs its own list.
#define ACCUMULATORS_8(X) X(1) X(2) X(3)
#define ACCUMULATORS_16(X) ACCUMULATORS_8(X) X(4) X(5) X(6) X(7)
#define ACCUMULATORS_24(X) ACCUMULATORS_16(X) X(8) X(9) X(10) X(11)
#define ACCUMULATORS_32(X) ACCUMULATORS_24(X) X(12) X(13) X(14) X(15)
#define ACCUMULATORS_40(X) ACCUMULATORS_32(X) X(16) X(17) X(18) X(19)
#define ACCUMULATORS_48(X) ACCUMULATORS_40(X) X(20) X(21) X(22) X(23)
#define ACCUMULATORS_56(X) ACCUMULATORS_48(X) X(24) X(25) X(26) X(27)
#define ACCUMULATORS_64(X) ACCUMULATORS_56(X) X(28) X(29) X(30) X(31)
#define ACCUMULATORS_72(X) ACCUMULATORS_64(X) X(32) X(33) X(34) X(35)
#define ACCUMULATORS_80(X) ACCUMULATORS_72(X) X(36) X(37) X(38) X(39)
#define ACCUMULATORS_88(X) ACCUMULATORS_80(X) X(40) X(41) X(42) X(43)
#define ACCUMULATORS_96(X) ACCUMULATORS_88(X) X(44) X(45) X(46) X(47)
#define ACCUMULATORS_104(X) ACCUMULATORS_96(X) X(48) X(49) X(50) X(51)
#define ACCUMULATORS_112(X) ACCUMULATORS_104(X) X(52) X(53) X(54) X(55)
#define ACCUMULATORS_120(X) ACCUMULATORS_112(X) X(56) X(57) X(58) X(59)
#define ACCUMULATORS_128(X) ACCUMULATORS_120(X) X(60) X(61) X(62) X(63)
#define ACCUMULATORS_136(X) ACCUMULATORS_128(X) X(64) X(65) X(66) X(67)
#define ACCUMULATORS_144(X) ACCUMULATORS_136(X) X(68) X(69) X(70) X(71)
#define ACCUMULATORS_152(X) ACCUMULATORS_144(X) X(72) X(73) X(74) X(75)
#define ACCUMULATORS_160(X) ACCUMULATORS_152(X) X(76) X(77) X(78) X(79)
#define ACCUMULATORS_168(X) ACCUMULATORS_160(X) X(80) X(81) X(82) X(83)
#define ACCUMULATORS_176(X) ACCUMULATORS_168(X) X(84) X(85) X(86) X(87)
#define ACCUMULATORS_184(X) ACCUMULATORS_176(X) X(88) X(89) X(90) X(91)
#define ACCUMULATORS_192(X) ACCUMULATORS_184(X) X(92) X(93) X(94) X(95)
#define ACCUMULATORS_200(X) ACCUMULATORS_192(X) X(96) X(97) X(98) X(99)
#define ACCUMULATORS_208(X) ACCUMULATORS_200(X) X(100) X(101) X(102) X(103)
#define ACCUMULATORS_216(X) ACCUMULATORS_208(X) X(104) X(105) X(106) X(107)
#define ACCUMULATORS_224(X) ACCUMULATORS_216(X) X(108) X(109) X(110) X(111)
#define ACCUMULATORS_232(X) ACCUMULATORS_224(X) X(112) X(113) X(114) X(115)
#define ACCUMULATORS_240(X) ACCUMULATORS_232(X) X(116) X(117) X(118) X(119)
#define ACCUMULATORS_248(X) ACCUMULATORS_240(X) X(120) X(121) X(122) X(123)
#define ACCUMULATORS_256(X) ACCUMULATORS_248(X) X(124) X(125) X(126) X(127)

#define AS_TEXT(i) ", %" #i
#define AS_OPERAND(i) , "+f"(d[i])
#define INSTRUCTION(N)                                                     \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." ELEMENT "." ELEMENT \
  " {%0" ACCUMULATORS_##N(AS_TEXT) "}, "

// n0 to n6 are the numbers of the operands that follow the accumulators.
#define DEFINE_PRODUCT(N, n0, n1, n2, n3, n4, n5, n6)                                         \
  template <>                                                                                 \
  struct Product<N> {                                                                         \
    static DEVICE void from_shared(float* d, uint64_t a, uint64_t b, bool add) {              \
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #n2 ", 0;\n" INSTRUCTION(N)             \
                   "%" #n0 ", %" #n1 ", p, 1, 1, 0, 0; }"                                     \
                   : "+f"(d[0]) ACCUMULATORS_##N(AS_OPERAND)                                  \
                   : "l"(a), "l"(b), "r"(int(add)));                                          \
    }                                                                                         \
    template <int TransposeB>                                                                 \
    static DEVICE void from_registers(float* d, const uint32_t* a, uint64_t b, bool add) {    \
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #n5 ", 0;\n" INSTRUCTION(N)             \
                   "{%" #n0 ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4 ", p, 1, 1, %" #n6 "; }" \
                   : "+f"(d[0]) ACCUMULATORS_##N(AS_OPERAND)                                  \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)),       \
                     "n"(TransposeB));                                                        \
    }                                                                                         \
  };

DEFINE_PRODUCT(8, 4, 5, 6, 7, 8, 9, 10)
DEFINE_PRODUCT(16, 8, 9, 10, 11, 12, 13, 14)
DEFINE_PRODUCT(24, 12, 13, 14, 15, 16, 17, 18)
DEFINE_PRODUCT(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_PRODUCT(40, 20, 21, 22, 23, 24, 25, 26)
DEFINE_PRODUCT(48, 24, 25, 26, 27, 28, 29, 30)
DEFINE_PRODUCT(56, 28, 29, 30, 31, 32, 33, 34)
DEFINE_PRODUCT(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_PRODUCT(72, 36, 37, 38, 39, 40, 41, 42)
DEFINE_PRODUCT(80, 40, 41, 42, 43, 44, 45, 46)
DEFINE_PRODUCT(88, 44, 45, 46, 47, 48, 49, 50)
DEFINE_PRODUCT(96, 48, 49, 50, 51, 52, 53, 54)
DEFINE_PRODUCT(104, 52, 53, 54, 55, 56, 57, 58)
DEFINE_PRODUCT(112, 56, 57, 58, 59, 60, 61, 62)
DEFINE_PRODUCT(120, 60, 61, 62, 63, 64, 65, 66)
DEFINE_PRODUCT(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_PRODUCT(136, 68, 69, 70, 71, 72, 73, 74)
DEFINE_PRODUCT(144, 72, 73, 74, 75, 76, 77, 78)
DEFINE_PRODUCT(152, 76, 77, 78, 79, 80, 81, 82)
DEFINE_PRODUCT(160, 80, 81, 82, 83, 84, 85, 86)
DEFINE_PRODUCT(168, 84, 85, 86, 87, 88, 89, 90)
DEFINE_PRODUCT(176, 88, 89, 90, 91, 92, 93, 94)
DEFINE_PRODUCT(184, 92, 93, 94, 95, 96, 97, 98)
DEFINE_PRODUCT(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_PRODUCT(200, 100, 101, 102, 103, 104, 105, 106)
DEFINE_PRODUCT(208, 104, 105, 106, 107, 108, 109, 110)
DEFINE_PRODUCT(216, 108, 109, 110, 111, 112, 113, 114)
DEFINE_PRODUCT(224, 112, 113, 114, 115, 116, 117, 118)
DEFINE_PRODUCT(232, 116, 117, 118, 119, 120, 121, 122)
DEFINE_PRODUCT(240, 120, 121, 122, 123, 124, 125, 126)
DEFINE_PRODUCT(248, 124, 125, 126, 127, 128, 129, 130)
DEFINE_PRODUCT(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace hopper
