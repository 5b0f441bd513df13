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
    read_step();
    while (!(upcoming.flags & kStop)) {
      if (upcoming.flags & kHidden) {
        skip_step();
      } else {
        do_block();
      }
      read_step();
    }
    tma_store_wait_read();
  }

 private:
  struct Visit {
    int flags, sums;
    Place place;
  };

  // The pipeline

  DEVICE void do_block() {
    mbarrier_wait(full(kKeyPairs + keys.stage()), keys.parity());
#pragma unroll 1
    for (bool last = false; !last;) {
      const Visit visit = upcoming;
      last = visit.flags & kLastStep;
      multiply<0>(visit);
    }
  }

  template <int Column>
  DEVICE void multiply(const Visit& visit) {
    constexpr bool kLastPass = Column + kPassWidth >= kWidth;
    float dq[pass_width(Column) / 2] = {};
    if constexpr (kOwned) read_sums<Column>(visit, dq);
    if constexpr (Column == 0) mbarrier_wait(full(kSlotPairs + slots.stage()), slots.parity());
    start<Column>(dq);
    // The step after a block's last may have to wait until this one frees the keys.
    if (kLastPass && !(visit.flags & kLastStep)) read_step();
    wgmma_wait<0>();
    pin(dq);
    if constexpr (kLastPass) release(visit);
    deliver<Column>(visit, dq);
    if constexpr (!kLastPass) multiply<Column + kPassWidth>(visit);
  }

  // A hidden block adds nothing, but it may be the one that has to clear a tile, or to round it.
  DEVICE void skip_step() {
    if constexpr (kOwned) {
      if (upcoming.flags & kEmpty || !(upcoming.flags & (kFirstVisit | kLastVisit))) return;
      pass_on<0>(upcoming);
    }
  }

  template <int Column>
  DEVICE void pass_on(const Visit& visit) {
    float dq[pass_width(Column) / 2];
    read_sums<Column>(visit, dq);
    deliver<Column>(visit, dq);
    if constexpr (Column + kPassWidth < kWidth) pass_on<Column + kPassWidth>(visit);
  }

  DEVICE void read_step() {
    mbarrier_wait(full(kStepPairs + steps.stage()), steps.parity());
    const Step& step = step_in(steps.stage());
    upcoming = {uniform(step.flags), uniform(step.sums)};
    if constexpr (kOwned) {
      upcoming.place = {uniform(step.place.row) + 16 * warp, uniform(step.place.head),
                        uniform(step.place.batch)};
    }
    mbarrier_arrive_warp(empty(kStepPairs + steps.stage()));
    steps.advance();
  }

  template <int Column, int Count>
  DEVICE void start(float (&dq)[Count]) {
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
  }

  DEVICE void release(const Visit& visit) {
    mbarrier_arrive_warp(empty(kSlotPairs + slots.stage()));
    slots.advance();
    if (visit.flags & kLastStep) {
      mbarrier_arrive_warp(empty(kKeyPairs + keys.stage()));
      keys.advance();
    }
  }

  // The results

  template <int Column, int Count>
  DEVICE void deliver(const Visit& visit, const float (&dq)[Count]) {
    if constexpr (!kOwned) {
      add_to_sums<Column>(visit, dq);
    } else if (visit.flags & kLastVisit) {
      store<Column>(visit.place, dq);
    } else {
      write_sums<Column>(visit, dq);
    }
  }

  template <int Column, int Count>
  DEVICE void add_to_sums(const Visit& visit, const float (&dq)[Count]) {
    const uint32_t outbox = next_outbox();
#pragma unroll
    for (int i = 0; i < Count; i += 4) st_shared(outbox + 128 * i + 16 * lane(), dq + i);
    send([&] { bulk_reduce_add(warp_sums(visit) + 4 * Column, outbox, 128 * Count); });
  }

  template <int Column, int Count>
  DEVICE void read_sums(const Visit& visit, float (&dq)[Count]) const {
    const float4* sums = own_sums(visit);
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const float4 x = visit.flags & kFirstVisit ? float4{} : sums[4 * Column + 8 * i];
      dq[i] = x.x, dq[i + 1] = x.y, dq[i + 2] = x.z, dq[i + 3] = x.w;
    }
  }

  template <int Column, int Count>
  DEVICE void write_sums(const Visit& visit, const float (&dq)[Count]) const {
    float4* sums = own_sums(visit);
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      sums[4 * Column + 8 * i] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    }
  }

  template <int Column, int Count>
  DEVICE void store(const Place& place, const float (&dq)[Count]) {
    const uint32_t outbox = next_outbox();
#pragma unroll
    for (int i = 0; 32 * i < Count; ++i) write_piece(outbox + i * kPieceBytes, dq, 64 * i, p.scale);
    send([&] {
#pragma unroll
      for (int i = 0; 32 * i < Count; ++i) {
        store_box(p.dq, outbox + i * kPieceBytes, Column + 64 * i, place);
      }
    });
  }

  // Addresses

  static DEVICE constexpr int pass_width(int column) {
    return column + kPassWidth < kWidth ? kPassWidth : kWidth - column;
  }

  DEVICE float4* warp_sums(const Visit& visit) const {
    return p.sums + int64_t{visit.sums} * kTileVectors + warp * kWarpVectors;
  }

  DEVICE float4* own_sums(const Visit& visit) const {
    float4* sums = warp_sums(visit) + lane();
    asm("" : "+l"(sums));  // Else each vector's address is kept apart, in registers that spill.
    __builtin_assume(__isGlobal(sums));
    return sums;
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
  Visit upcoming;
};

}  // namespace backward
