// A warpgroup that holds dK and dV of 64 keys, while tiles of queries stream past.
//
// It computes the scores transposed, S' = K Q' and dP' = V dO', so that P' and dS' are already the
// A operands of dV += P' dO and dK += dS' Q. It leaves dS' in a slot for the warpgroup of dQ.
#pragma once

#include "scores.cuh"

namespace backward {

class KeyGroup {
 public:
  DEVICE KeyGroup(const Params& p, int warp) : p(p), warp(warp), scores(p, warp) {}

  DEVICE void run() {
    if (group() == kGroups - 1) pass_turn();
    for (uint32_t count = 0;; ++count) {
      wait_for_step();
      read_flags();
      if (flags & kStop) break;
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) dk[i] = dv[i] = 0.f;
      flags& kHidden ? skip_block() : do_block(block_number(count));
      finish(block_number(count));
    }
    if (group() == 0) take_turn();
    tma_store_wait_read();
  }

 private:
  // The pipeline

  DEVICE void skip_block() {
    for (;;) {
      release(steps.stage());
      steps.advance();
      if (flags & kLastStep) return;
      wait_for_step();
      read_flags();
    }
  }

  DEVICE void do_block(const Block& block) {
    scores.open(block);
    mbarrier_wait(full(kKeyPairs + keys.stage()), keys.parity());
    if constexpr (kHeld > 0) hold(held_keys, kKeysAt);
    if constexpr (kHeld > 1) hold(held_values, kValuesAt);
    // The last block's results left through the slots.
    tma_store_wait_read();
    __syncwarp();
    kOverlap ? overlapped_steps() : plain_steps();
    mbarrier_arrive_warp(empty(kKeyPairs + keys.stage()));
    keys.advance();
  }

  DEVICE void plain_steps() {
#pragma unroll 1
    for (;;) {
      take_turn();
      start_scores();
      if constexpr (!kStagger) start_products();
      pass_turn();
      differentiate<0>();
      write_slot();
      start_gradients(steps.stage());
      publish_slot();
      take_gradients(steps.stage());
      steps.advance();
      if (flags & kLastStep) return;
      wait_for_step();
    }
  }

  // Each step's exponentials run beside the last step's gradients, at a cost of 32 registers.
  DEVICE void overlapped_steps() {
    start_scores();
    start_products();
    differentiate<0>();
#pragma unroll 1
    for (;;) {
      write_slot();
      const int previous = steps.stage();
      steps.advance();
      if (flags & kLastStep) {
        start_gradients(previous);
        publish_slot();
        return take_gradients(previous);
      }
      wait_for_step();
      take_turn();
      start_scores();
      start_products();
      publish_slot();
      start_gradients(previous);
      pass_turn();
      differentiate<1>();
      take_gradients(previous);
    }
  }

  // Turns S' and dP' into P' and dS', with `Later` groups of GEMMs running behind them.
  template <int Later>
  DEVICE void differentiate() {
    read_flags();
    const int stage = steps.stage();
    wgmma_wait<kStagger ? 0 : Later + 1>();
    pin(scores.s);
    if constexpr (kSoftcap) {
      if constexpr (kStagger) start_products();
      wgmma_wait<Later>();
      pin(scores.dp);
      scores.centre(stage);
      scores.cap();
    }
    scores.subtract_lse(stage, flags);
    if constexpr (STAGGER % 2 && !kSoftcap) start_products();
    scores.exponentiate(stage, flags);
    if constexpr (STAGGER == 2 && !kSoftcap) start_products();
    if constexpr (!kSoftcap) {
      wgmma_wait<Later>();
      pin(scores.dp);
      scores.centre(stage);
    }
    scores.multiply();
  }

  DEVICE void write_slot() {
    scores.round(weights, slopes);
    wait_for_slot();
    const uint32_t own = piece_in(slots) + matrix_offset<128>();
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      stmatrix(own ^ 32 * i, slopes[4 * i], slopes[4 * i + 1], slopes[4 * i + 2],
               slopes[4 * i + 3]);
    }
  }

  DEVICE void publish_slot() {
    fence_proxy_async();
    __syncwarp();
    mbarrier_arrive_warp(full(kSlotPairs + slots.stage()));
    slots.advance();
  }

  // The GEMMs

  DEVICE void start_scores() { start<(kHeld > 0)>(scores.s, held_keys, kKeysAt, kQueriesAt); }

  DEVICE void start_products() {
    start<(kHeld > 1)>(scores.dp, held_values, kValuesAt, kGradientsAt);
  }

  template <bool Held>
  DEVICE void start(float* d, const uint32_t* held, int a_at, int b_at) {
    const Descriptor<kRowBytes> a(
        shared(a_at + keys.stage() * kKeyBytes + group() * 64 * kRowBytes));
    const Descriptor<kRowBytes> b(shared(b_at + steps.stage() * kQueryBytes), kQueryPanelBytes);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) d[i] = 0.f;
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kWidthSteps; ++step) {
      const uint64_t columns = b.at(step_offset(step, kQueryPanelBytes));
      if constexpr (Held) {
        Wgmma<Element, kRows>::rs<0>(d, held + 4 * step, columns, step > 0);
      } else {
        Wgmma<Element, kRows>::ss(d, a.at(step_offset(step, kKeyPanelBytes)), columns, step > 0);
      }
    }
    wgmma_commit();
  }

  DEVICE void start_gradients(int stage) {
    pin(dv), pin(dk);
    wgmma_fence();
    accumulate(dv, weights, kGradientsAt + stage * kQueryBytes);
    accumulate(dk, slopes, kQueriesAt + stage * kQueryBytes);
    wgmma_commit();
  }

  static DEVICE void accumulate(float* d, const Rounded& a, int b_at) {
    const Descriptor<kRowBytes> b(shared(b_at), kQueryPanelBytes);
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step) {
      Wgmma<Element, kWidth>::rs<1>(d, a + 4 * step, b.at(step * 16 * kRowBytes), true);
    }
  }

  DEVICE void take_gradients(int stage) {
    wgmma_wait<0>();
    pin(dv), pin(dk);
    release(stage);
  }

  // The results

  DEVICE void finish(const Block& block) {
    const float dv_scale = kDropout ? p.dropout_scale : 1.f;
    if (const int partial = uniform(block.partial); partial >= 0) {
      float* to = p.partials + int64_t{partial} * kPartialFloats;
      leave_partial(to, dk, p.scale);
      return leave_partial(to + kKeys * kWidth, dv, dv_scale);
    }
    const Place place{uniform(block.place.row) + 16 * warp, uniform(block.place.head),
                      uniform(block.place.batch)};
    Ring<kSlots> ahead = slots;
    store<0, 0>(p.dv, dv, dv_scale, place, ahead);
    store<0, (kWidth + 63) / 64>(p.dk, dk, p.scale, place, ahead);
  }

  // The results borrow this warp's pieces of the slots, in the order in which those come free.
  template <int Column, int Count>
  DEVICE void store(const CUtensorMap& map, const float* x, float scale, const Place& place,
                    Ring<kSlots>& ahead) {
    if constexpr (Count < kSlots) {
      mbarrier_wait(empty(kSlotPairs + ahead.stage()), ahead.parity() ^ 1);
    }
    if constexpr (Count == 0) tma_store_wait_read();
    if constexpr (Count >= kSlots) tma_store_wait_read<kSlots - 1>();
    __syncwarp();
    constexpr int kColumns = kWidth - Column < 64 ? kWidth - Column : 64;
    store_piece<kColumns>(map, piece_in(ahead), x + Column / 2, scale, Column, place);
    ahead.advance();
    if constexpr (Column + 64 < kWidth) store<Column + 64, Count + 1>(map, x, scale, place, ahead);
  }

  DEVICE void leave_partial(float* to, const float* x, float scale) const {
    to += (16 * warp + lane() / 4) * kWidth + lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      *reinterpret_cast<float2*>(to + i % 2 * 8 * kWidth + i / 2 * 8) = {x[2 * i] * scale,
                                                                         x[2 * i + 1] * scale};
    }
  }

  // Buffers and turns

  DEVICE void hold(uint32_t* to, int at) {
    const uint32_t rows = shared(at + keys.stage() * kKeyBytes + 16 * warp * kRowBytes);
#pragma unroll
    for (int step = 0; step < kWidthSteps; ++step) {
      ldmatrix(to + 4 * step, rows + step * 16 / kPanel * kKeyPanelBytes +
                                  (matrix_offset<kRowBytes>() ^ step * 16 % kPanel * 2));
    }
  }

  DEVICE void wait_for_step() { mbarrier_wait(full(kStepPairs + steps.stage()), steps.parity()); }
  DEVICE void read_flags() { flags = uniform(step_in(steps.stage()).flags); }
  DEVICE void wait_for_slot() {
    mbarrier_wait(empty(kSlotPairs + slots.stage()), slots.parity() ^ 1);
  }
  DEVICE void release(int stage) { mbarrier_arrive_warp(empty(kStepPairs + stage)); }

  DEVICE uint32_t piece_in(const Ring<kSlots>& ring) const {
    return shared(kSlotsAt + ring.stage() * kSlotBytes + warp * kPieceBytes);
  }

  DEVICE void take_turn() {
    if constexpr (kTurns) bar_sync(1 + group(), 256);
  }

  DEVICE void pass_turn() {
    if constexpr (kTurns) bar_arrive(group() + 1 == kGroups ? 1 : group() + 2, 256);
  }

  DEVICE int group() const { return warp / 4; }

  const Params& p;
  const int warp;
  Ring<kStages> steps;
  Ring<kKeyStages> keys;
  Ring<kSlots> slots;
  int flags;

  uint32_t held_keys[4 * kWidthSteps], held_values[4 * kWidthSteps];
  Scores scores;
  Rounded weights, slopes;  // P' and dS'.
  float dk[kWidth / 2], dv[kWidth / 2];
};

}  // namespace backward
