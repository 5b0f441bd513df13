// The warpgroup that computes dQ = dS K for each step, and adds it to the tile's sums.
//
// Where workers share a tile, TMA adds to the sums atomically, and finish_kernel rounds them. A
// worker that owns its tiles reads and writes their sums itself, and rounds them on its last visit.
#pragma once

#include "loader.cuh"

namespace backward {

class QueryGroup {
 public:
  DEVICE QueryGroup(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE void run() {
    int finished_steps = 0, finished_blocks = 0;
    for (bool first = true;; ++finished_steps) {
      if constexpr (!kOwnLoader) load(finished_steps, finished_blocks);
      read_step();
      if (flags & kStop) break;
      if (!(flags & kHidden)) {
        if (first) mbarrier_wait(full(kKeyPairs + keys.stage()), keys.parity());
        passes<0, true>();
        first = flags & kLastStep;
        finished_blocks += first;
      } else if (kOwned && !(flags & kEmpty) && flags & (kFirstVisit | kLastVisit)) {
        passes<0, false>();
      }
    }
    tma_store_wait_read();
  }

 private:
  // Where registers allow no warpgroup for the loader, it runs between this one's steps.
  DEVICE void load(int finished_steps, int finished_blocks) {
    if (warp == 0 && elect_one()) {
      Loader& loader = Loader::get();
#pragma unroll 1
      while (loader.may_issue(finished_steps, finished_blocks)) loader.issue(p);
    }
    __syncwarp();
  }

  DEVICE void read_step() {
    mbarrier_wait(full(kStepPairs + steps.stage()), steps.parity());
    const Step& step = step_in(steps.stage());
    flags = uniform(step.flags);
    sums = p.sums + int64_t{uniform(step.sums)} * kTileVectors + warp * kWarpVectors;
    if constexpr (kOwned) {
      sums += lane();
      asm("" : "+l"(sums));  // Else each vector's address is kept apart, in registers that spill.
      __builtin_assume(__isGlobal(sums));
      place = {uniform(step.place.row) + 16 * warp, uniform(step.place.head),
               uniform(step.place.batch)};
    }
    mbarrier_arrive_warp(empty(kStepPairs + steps.stage()));
    steps.advance();
  }

  template <int Column, bool Multiplies>
  DEVICE void passes() {
    constexpr bool kLastPass = Column + kPassWidth >= kWidth;
    constexpr int kColumns = kLastPass ? kWidth - Column : kPassWidth;
    float dq[kColumns / 2];
    if constexpr (kOwned) read_sums<Column>(dq);
    if constexpr (Multiplies) {
      if constexpr (Column == 0) mbarrier_wait(full(kSlotPairs + slots.stage()), slots.parity());
      multiply<Column>(dq);
      if constexpr (kLastPass) release();
    }
    if constexpr (!kOwned) {
      add_to_sums<Column>(dq);
    } else if (flags & kLastVisit) {
      store<Column, kColumns>(next_outbox(), dq);
    } else {
      write_sums<Column>(dq);
    }
    if constexpr (!kLastPass) passes<Column + kPassWidth, Multiplies>();
  }

  template <int Column, int Count>
  DEVICE void multiply(float (&dq)[Count]) {
    const Descriptor<128> a(shared(kSlotsAt + slots.stage() * kSlotBytes));
    const Descriptor<kRowBytes> b(
        shared(kKeysAt + keys.stage() * kKeyBytes + Column / kPanel * kKeyPanelBytes),
        kKeyPanelBytes);
    if constexpr (kOwned) pin(dq);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      Wgmma<Element, 2 * Count>::template ss<1, 1>(dq, a.at(step * kPieceBytes),
                                                   b.at(step * 16 * kRowBytes), kOwned || step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(dq);
  }

  DEVICE void release() {
    mbarrier_arrive_warp(empty(kSlotPairs + slots.stage()));
    slots.advance();
    if (flags & kLastStep) {
      mbarrier_arrive_warp(empty(kKeyPairs + keys.stage()));
      keys.advance();
    }
  }

  template <int Column, int Count>
  DEVICE void add_to_sums(const float (&dq)[Count]) {
#if DIRECT == 1
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      asm volatile(
          "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + 4 * Column + 8 * i + lane()),
          "f"(dq[i]), "f"(dq[i + 1]), "f"(dq[i + 2]), "f"(dq[i + 3]));
    }
    return;
#endif
    const uint32_t outbox = next_outbox();
#pragma unroll
    for (int i = 0; i < Count; i += 4) st_shared(outbox + 128 * i + 16 * lane(), dq + i);
    fence_proxy_async();
    __syncwarp();
    if (DIRECT == 0 && elect_one()) {
      bulk_reduce_add(sums + 4 * Column, outbox, 128 * Count);
      tma_store_commit();
    }
  }

  template <int Column, int Count>
  DEVICE void read_sums(float (&dq)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const float4 x = flags & kFirstVisit ? float4{} : sums[4 * Column + 8 * i];
      dq[i] = x.x, dq[i + 1] = x.y, dq[i + 2] = x.z, dq[i + 3] = x.w;
    }
  }

  template <int Column, int Count>
  DEVICE void write_sums(const float (&dq)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      sums[4 * Column + 8 * i] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    }
  }

  template <int Column, int Columns>
  DEVICE void store(uint32_t piece, const float* dq) const {
    store_piece<(Columns < 64 ? Columns : 64)>(p.dq, piece, dq, p.scale, Column, place);
    if constexpr (Columns > 64) store<Column + 64, Columns - 64>(piece + kPieceBytes, dq + 32);
  }

  DEVICE uint32_t next_outbox() {
    tma_store_wait_read<kOutboxes - 1>();
    __syncwarp();
    const int box = warp * kOutboxes + outboxes.stage();
    outboxes.advance();
    return shared(kOutboxesAt + box * kOutboxBytes);
  }

  const Params& p;
  const int warp;
  Ring<kStages> steps;
  Ring<kKeyStages> keys;
  Ring<kSlots> slots;
  Ring<kOutboxes> outboxes;
  int flags;
  float4* sums;  // This warp's, of the step's tile.
  Place place;
};

}  // namespace backward
