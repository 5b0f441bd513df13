// A warpgroup that holds dK and dV of 64 keys, while tiles of queries stream past.
//
// It computes the scores transposed, S' = K Q' and dP' = V dO', so that P' and dS' are already the
// A operands of dV += P' dO and dK += dS' Q. It leaves dS' in a slot for the warpgroup of dQ.
#pragma once

#include "scores.cuh"

namespace backward {

// Where registers cannot hold both dK and dV, two warpgroups have the same keys and hold one each.
template <bool HoldsDk, bool HoldsDv>
class KeyGroup {
 public:
  DEVICE KeyGroup(const Params& p, int warp) : p(p), warp(warp), scores(p, key_warp()) {}

  DEVICE void run() {
    for (uint32_t count = 0;; ++count) {
      wait_for_step();
      read_flags();
      if (flags & kStop) break;
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) dk[i] = dv[i] = 0.f;
      if (flags & kHidden) {
        skip_block();
      } else {
        do_block(block_number(count));
      }
      finish(block_number(count));
    }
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
    if constexpr (kHeld) hold(held_keys, kKeysAt), hold(held_values, kValuesAt);
#pragma unroll 1
    do do_step();
    while (!(flags & kLastStep));
    mbarrier_arrive_warp(empty(kKeyPairs + keys.stage()));
    keys.advance();
  }

  // Each wait for a barrier stands where a GEMM is running anyway.
  DEVICE void do_step() {
    const int stage = steps.stage();
    start_scores();
    if constexpr (!kStagger) start_products();
    if constexpr (kSlots > 1) wait_for_slot(slots);
    read_flags();
    scores.find_seen(stage, flags);
    differentiate(stage);
    write_slot();
    start_gradients(stage);
    publish_slot();
    steps.advance();
    if (!(flags & kLastStep)) wait_for_step();
    wgmma_wait<0>();
    pin_gradients();
    release(stage);
  }

  // Turns S' and dP' into P' and dS'.
  DEVICE void differentiate(int stage) {
    wgmma_wait<HoldsDk && !kStagger>();
    pin(scores.s);
    if constexpr (kSoftcap) {
      scores.cap();
      if constexpr (kStagger) scores.settle(flags), start_products();
      take_products(stage);
      scores.differentiate_cap();
    }
    scores.subtract_lse(stage);
    if constexpr (kStagger && !kSoftcap) scores.settle(flags), start_products();
    scores.exponentiate();
    scores.hide(flags);
    if constexpr (!kSoftcap) take_products(stage);
    scores.multiply();
  }

  DEVICE void take_products(int stage) {
    if constexpr (HoldsDk) {
      wgmma_wait<0>();
      pin(scores.dp);
    }
    scores.subtract_delta(stage);
  }

  DEVICE void write_slot() {
    scores.round(weights, slopes);
    if constexpr (!HoldsDk) return;
    if constexpr (kSlots == 1) wait_for_slot(slots);
    // The last block's results left through the slots.
    tma_store_wait_read();
    __syncwarp();
    const uint32_t own = piece_in(slots) + matrix_offset<128>();
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      stmatrix(own ^ 32 * i, slopes[4 * i], slopes[4 * i + 1], slopes[4 * i + 2],
               slopes[4 * i + 3]);
    }
  }

  DEVICE void publish_slot() {
    if constexpr (!HoldsDk) return;
    fence_proxy_async();
    __syncwarp();
    mbarrier_arrive_warp(full(kSlotPairs + slots.stage()));
    slots.advance();
  }

  // The GEMMs

  DEVICE void start_scores() { start<kMinusLse>(scores.s, held_keys, kKeysAt, kQueriesAt); }

  DEVICE void start_products() {
    if constexpr (HoldsDk) start<kMinusDelta>(scores.dp, held_values, kValuesAt, kGradientsAt);
  }

  template <Statistic Which>
  DEVICE void start(float* d, const uint32_t* held, int a_at, int b_at) {
    const Descriptor<kRowBytes> a(
        shared(a_at + keys.stage() * kKeyBytes + key_warp() / 4 * 64 * kRowBytes));
    const Descriptor<kRowBytes> b(shared(b_at + steps.stage() * kQueryBytes), kQueryPanelBytes);
    // The first step ignores these. Without them, ptxas keeps the last step's values alive.
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) d[i] = 0.f;
    const Fold<Which> fold;
    wgmma_fence();
    if constexpr (kFolded) fold.start(d, steps.stage());
#pragma unroll
    for (int step = 0; step < kWidthSteps; ++step) {
      const uint64_t columns = b.at(step_offset(step, kQueryPanelBytes));
      if constexpr (kHeld) {
        Wgmma<Element, kRows>::rs<0>(d, held + 4 * step, columns, kFolded || step > 0);
      } else {
        Wgmma<Element, kRows>::ss(d, a.at(step_offset(step, kKeyPanelBytes)), columns,
                                  kFolded || step > 0);
      }
    }
    wgmma_commit();
  }

  DEVICE void start_gradients(int stage) {
    pin_gradients();
    wgmma_fence();
    if constexpr (HoldsDv) accumulate(dv, weights, kGradientsAt + stage * kQueryBytes);
    if constexpr (HoldsDk) accumulate(dk, slopes, kQueriesAt + stage * kQueryBytes);
    wgmma_commit();
  }

  static DEVICE void accumulate(float* d, const Rounded& a, int b_at) {
    // ptxas refuses an instruction that needs more registers than a thread starts with.
    constexpr int kParts = kWidth > 192 ? 2 : 1, kSkipped = 128 * (kParts - 1);
    const Descriptor<kRowBytes> b(shared(b_at), kQueryPanelBytes);
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step) {
      const int rows = step * 16 * kRowBytes;
      if constexpr (kParts > 1) Wgmma<Element, 128>::rs<1>(d, a + 4 * step, b.at(rows), true);
      const uint64_t rest = b.at(rows + kSkipped / kPanel * kQueryPanelBytes);
      Wgmma<Element, kWidth - kSkipped>::rs<1>(d + kSkipped / 2, a + 4 * step, rest, true);
    }
  }

  DEVICE void pin_gradients() {
    if constexpr (HoldsDv) pin(dv);
    if constexpr (HoldsDk) pin(dk);
  }

  // The results

  DEVICE void finish(const Block& block) {
    const float dv_scale = kDropout ? p.dropout_scale : 1.f;
    if (const int partial = uniform(block.partial); partial >= 0) {
      float* to = p.partials + int64_t{partial} * kPartialFloats;
      if constexpr (HoldsDk) leave_partial(to, dk, p.scale);
      if constexpr (HoldsDv) leave_partial(to + kKeys * kWidth, dv, dv_scale);
      return;
    }
    store({uniform(block.place.row) + 16 * key_warp(), uniform(block.place.head),
           uniform(block.place.batch)},
          dv_scale);
  }

  // dV and then dK borrow this warp's pieces of the slots, in the order in which those come free.
  DEVICE void store(const Place& place, float dv_scale) {
    constexpr int kEach = (kWidth + 63) / 64, kOfDv = HoldsDv * kEach;
    constexpr int kAtOnce = kSlots > 1 ? 2 : 1;
    static_assert((kOfDv + HoldsDk * kEach) % kAtOnce == 0);
    Ring<kSlots> ahead = slots;
#pragma unroll
    for (int first = 0; first < kOfDv + HoldsDk * kEach; first += kAtOnce) {
      first == 0 ? tma_store_wait_read() : tma_store_wait_read<kSlots / kAtOnce - 1>();
      __syncwarp();
      uint32_t pieces[kAtOnce];
#pragma unroll
      for (int n = first; n < first + kAtOnce; ++n, ahead.advance()) {
        if (n < kSlots) wait_for_slot(ahead);
        pieces[n - first] = piece_in(ahead);
        write_piece(piece_in(ahead), n < kOfDv ? dv : dk, n % kEach * 64,
                    n < kOfDv ? dv_scale : p.scale);
      }
      send([&] {
#pragma unroll
        for (int n = first; n < first + kAtOnce; ++n) {
          store_box(n < kOfDv ? p.dv : p.dk, pieces[n - first], n % kEach * 64, place);
        }
      });
    }
  }

  DEVICE void leave_partial(float* to, const float* x, float scale) const {
    to += (16 * key_warp() + lane() / 4) * kWidth + lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      *reinterpret_cast<float2*>(to + i % 2 * 8 * kWidth + i / 2 * 8) = {x[2 * i] * scale,
                                                                         x[2 * i + 1] * scale};
    }
  }

  // Buffers

  DEVICE void hold(uint32_t* to, int at) {
    const uint32_t rows = shared(at + keys.stage() * kKeyBytes + 16 * key_warp() * kRowBytes);
#pragma unroll
    for (int step = 0; step < kWidthSteps; ++step) {
      ldmatrix(to + 4 * step, rows + step * 16 / kPanel * kKeyPanelBytes +
                                  (matrix_offset<kRowBytes>() ^ step * 16 % kPanel * 2));
    }
  }

  DEVICE void wait_for_step() { mbarrier_wait(full(kStepPairs + steps.stage()), steps.parity()); }
  DEVICE void read_flags() { flags = uniform(step_in(steps.stage()).flags); }
  DEVICE void wait_for_slot(const Ring<kSlots>& ring) const {
    if constexpr (HoldsDk) mbarrier_wait(empty(kSlotPairs + ring.stage()), ring.parity() ^ 1);
  }
  DEVICE void release(int stage) { mbarrier_arrive_warp(empty(kStepPairs + stage)); }

  DEVICE uint32_t piece_in(const Ring<kSlots>& ring) const {
    return shared(kSlotsAt + ring.stage() * kSlotBytes + warp * kPieceBytes);
  }

  DEVICE int key_warp() const { return kParted ? warp % 4 : warp; }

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
