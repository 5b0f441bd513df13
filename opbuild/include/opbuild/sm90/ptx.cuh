// Hopper's PTX under its own names, apart from wgmma (wgmma.cuh).
// Shared memory is addressed by 32-bit offsets throughout.
#pragma once

#include <cuda.h>

#include "../device/math.cuh"

namespace opbuild::sm90 {

// Threads

// A value that all lanes share, in a form that lets the compiler keep it in a uniform register.
OPBUILD_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// True in one lane of a converged warp, the same lane every time.
OPBUILD_DEVICE bool elect_one() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

template <int Count>
OPBUILD_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
OPBUILD_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

OPBUILD_DEVICE void bar_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

OPBUILD_DEVICE void bar_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders no memory but what fence_mbarrier_init() has released.
OPBUILD_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Programmatic dependent launch: nothing before this call may touch global memory.
OPBUILD_DEVICE void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

OPBUILD_DEVICE void griddepcontrol_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;");
}

// mbarriers

OPBUILD_DEVICE void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

OPBUILD_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

OPBUILD_DEVICE void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// One arrival for the whole warp.
OPBUILD_DEVICE void mbarrier_arrive_warp(uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::
          "r"(barrier)
      : "memory");
}

// One arrival for this thread, on a barrier anywhere in the cluster.
OPBUILD_DEVICE void mbarrier_arrive_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

OPBUILD_DEVICE void mbarrier_arrive_remote(uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(barrier)
      : "memory");
}

// One arrival for the whole warp, in each of the cluster's first `blocks` blocks.
OPBUILD_DEVICE void mbarrier_arrive_in_each(uint32_t barrier, int blocks) {
  asm volatile(
      "{ .reg .pred p; .reg .u32 remote; setp.lt.u32 p, %1, %2;\n"
      "mapa.shared::cluster.u32 remote, %0, %1; @p mbarrier.arrive.shared::cluster.b64 _, "
      "[remote]; }" ::"r"(barrier),
      "r"(threadIdx.x % 32), "r"(blocks)
      : "memory");
}

// Arrives, and keeps the phase open until `bytes` more have been copied in.
OPBUILD_DEVICE void mbarrier_expect_tx(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase of this parity. On a fresh barrier, parity 1 passes at once.
// Build with WATCHDOG=1 while changing the pipeline: a deadlock then traps.
OPBUILD_DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
#if WATCHDOG
  asm volatile(
      "{ .reg .pred p; .reg .u32 start, now;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
      "mov.u32 start, %%globaltimer_lo;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
      "mov.u32 now, %%globaltimer_lo; sub.u32 now, now, start;\n"
      "setp.lt.u32 p, now, 2000000000; @p bra again; trap;\n"
      "done: }" ::"r"(barrier),
      "r"(parity)
      : "memory");
#else
  asm volatile(
      "{ .reg .pred p;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
#endif
}

// TMA. Coordinates run innermost first.

OPBUILD_DEVICE void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

OPBUILD_DEVICE void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int c0, int c1,
                             int c2, int c3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
      : "memory");
}

OPBUILD_DEVICE void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int c0, int c1,
                             int c2, int c3, int c4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
      : "memory");
}

// To the same place, and the same barrier, in each block of the cluster whose bit is in `blocks`.
OPBUILD_DEVICE void tma_load_multicast(uint32_t to, const CUtensorMap& map, uint32_t barrier,
                                       uint16_t blocks, int c0, int c1, int c2, int c3, int c4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;" ::"r"(to),
      "l"(&map), "r"(barrier), "h"(blocks), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
      : "memory");
}

OPBUILD_DEVICE void tma_load_multicast(uint32_t to, const CUtensorMap& map, uint32_t barrier,
                                       uint16_t blocks, int c0, int c1, int c2, int c3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%4, %5, %6, %7}], [%2], %3;" ::"r"(to),
      "l"(&map), "r"(barrier), "h"(blocks), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
      : "memory");
}

OPBUILD_DEVICE void tma_prefetch_l2(const CUtensorMap& map, int c0, int c1, int c2, int c3) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(c0), "r"(c1), "r"(c2), "r"(c3)
               : "memory");
}

OPBUILD_DEVICE void tma_prefetch_l2(const CUtensorMap& map, int c0, int c1, int c2, int c3,
                                    int c4) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
               : "memory");
}

OPBUILD_DEVICE void tma_store(const CUtensorMap& map, uint32_t from, int c0, int c1, int c2,
                              int c3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          &map),
      "r"(from), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
      : "memory");
}

OPBUILD_DEVICE void tma_store(const CUtensorMap& map, uint32_t from, int c0, int c1, int c2, int c3,
                              int c4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::
          "l"(&map),
      "r"(from), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
      : "memory");
}

// Plain runs of bytes, in multiples of 16.
OPBUILD_DEVICE void bulk_load(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Adds floats to global memory, each atomically. It is committed and awaited as a store is.
OPBUILD_DEVICE void bulk_reduce_add(void* to, uint32_t from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

OPBUILD_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int StillReading = 0>
OPBUILD_DEVICE void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(StillReading) : "memory");
}

// Orders this thread's ordinary accesses to shared memory before TMA's.
OPBUILD_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Shared memory

OPBUILD_DEVICE void ldmatrix(uint32_t* to, uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from)
               : "memory");
}

OPBUILD_DEVICE void stmatrix(uint32_t to, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

OPBUILD_DEVICE void stmatrix(uint32_t to, uint32_t a, uint32_t b) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(a), "r"(b)
               : "memory");
}

OPBUILD_DEVICE float4 ld_shared(uint32_t from) {
  float4 x;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
               : "r"(from)
               : "memory");
  return x;
}

OPBUILD_DEVICE void ld_shared(uint32_t (&words)[4], uint32_t from) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(from)
               : "memory");
}

OPBUILD_DEVICE void st_shared(uint32_t to, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

OPBUILD_DEVICE void st_shared(uint32_t to, const float* x) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(x[0]), "f"(x[1]),
               "f"(x[2]), "f"(x[3])
               : "memory");
}

// The same place in the shared memory of another block of the cluster.
OPBUILD_DEVICE uint32_t mapa(uint32_t address, int rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// Stores four floats in another block and counts their bytes on its barrier.
OPBUILD_DEVICE void st_async(uint32_t to, const float* x, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(barrier)
      : "memory");
}

// Global memory

OPBUILD_DEVICE void st_global_if(bool wanted, void* to, const uint32_t (&words)[4]) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               :
               : "r"(int{wanted}), "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3]));
}

OPBUILD_DEVICE void st_release(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

OPBUILD_DEVICE uint64_t ld_acquire(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

}  // namespace opbuild::sm90
