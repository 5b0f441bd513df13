// Hopper's barriers, tensor copies and warpgroup products, by name. Addresses are shared-memory ones.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace spatial::ptx {

__device__ inline void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ inline void wait(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

// Named barriers between two warpgroups.
__device__ inline void take_turn(int id) { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
__device__ inline void give_turn(int id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

__device__ inline bool elect_one() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

template <int kCount>
__device__ void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount)); }

template <int kCount>
__device__ void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount)); }

__device__ inline void prefetch_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

__device__ inline void copy_pixels(uint32_t to, const CUtensorMap* map, uint32_t barrier, int channel,
                                   int x, int y, int image) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(map), "r"(barrier), "r"(channel), "r"(x),
      "r"(y), "r"(image) : "memory");
}

// Weight rows come in bands of 32.
__device__ inline void copy_weights(uint32_t to, const CUtensorMap* map, uint32_t barrier, int k, int band) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %4, %4, %5}], [%2];" ::"r"(to), "l"(map), "r"(barrier), "r"(k), "r"(0),
      "r"(band) : "memory");
}

__device__ inline void prefetch_weights(const CUtensorMap* map, int k, int band) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %2, %2, %3}];" ::"l"(map), "r"(k),
               "r"(0), "r"(band) : "memory");
}

__device__ inline void store_if(bool wanted, void* address, const uint32_t (&words)[4]) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{wanted}),
               "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// Describes rows of 128 bytes under the 128-byte swizzle, 1024 bytes to each 8 rows.
__device__ inline uint64_t matrix_at(uint32_t address) {
  return (address & 0x3ffff) >> 4 | uint64_t{1} << 16 | uint64_t{64} << 32 | uint64_t{1} << 62;
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
__device__ void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory"); }

// Stops the compiler from moving uses of the accumulators across this point.
template <int kCount>
__device__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

#if ELEMENT_BRAIN
#define SPATIAL_TYPES ".f32.bf16.bf16"
#else
#define SPATIAL_TYPES ".f32.f16.f16"
#endif
#define SPATIAL_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SPATIAL_D16(i) SPATIAL_D4(i), SPATIAL_D4(i + 4), SPATIAL_D4(i + 8), SPATIAL_D4(i + 12)
#define SPATIAL_D32(i) SPATIAL_D16(i), SPATIAL_D16(i + 16)
#define SPATIAL_R16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SPATIAL_R32 SPATIAL_R16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SPATIAL_R48 SPATIAL_R32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SPATIAL_R64 SPATIAL_R48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SPATIAL_R80 SPATIAL_R64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define SPATIAL_R128                                                                          \
  SPATIAL_R80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98"  \
              ",%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113"    \
              ",%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// d[64, N] += a[64, 16] * b[N, 16]^T, one overload for each N.
#define SPATIAL_MULTIPLY(N, registers, matrices, ...)                                        \
  __device__ inline void multiply(float (&d)[N / 2], uint64_t a, uint64_t b) {               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16" SPATIAL_TYPES " {" registers   \
                 "}, " matrices ", 1, 1, 1, 0, 0;" : __VA_ARGS__ : "l"(a), "l"(b));          \
  }

SPATIAL_MULTIPLY(32, SPATIAL_R16, "%16, %17", SPATIAL_D16(0))
SPATIAL_MULTIPLY(64, SPATIAL_R32, "%32, %33", SPATIAL_D32(0))
SPATIAL_MULTIPLY(96, SPATIAL_R48, "%48, %49", SPATIAL_D32(0), SPATIAL_D16(32))
SPATIAL_MULTIPLY(128, SPATIAL_R64, "%64, %65", SPATIAL_D32(0), SPATIAL_D32(32))
SPATIAL_MULTIPLY(160, SPATIAL_R80, "%80, %81", SPATIAL_D32(0), SPATIAL_D32(32), SPATIAL_D16(64))
SPATIAL_MULTIPLY(256, SPATIAL_R128, "%128, %129", SPATIAL_D32(0), SPATIAL_D32(32), SPATIAL_D32(64), SPATIAL_D32(96))

}  // namespace spatial::ptx
