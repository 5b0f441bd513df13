// A warpgroup that computes: 64 query rows of each of its block's tasks.
//
// One step starts the scores of key block j and the weighted values of block j - 1 together, then
// does the softmax of block j while the tensor cores work for the other warpgroups. The pipeline
// runs on across tasks: a task's last values go with the next one's first scores.
#pragma once

#include "key_mask.cuh"
#include "partials.cuh"
#include "result.cuh"

namespace hopper {

class Consumer {
 public:
  DEVICE Consumer(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE void run() {
    if (!open_task()) return;
    if (group() == kGroups - 1) pass_turn();
    first_scores();
    for (;;) {
      complete_scores();
      careful_softmax<true>(weights);
      apply_dropout(weights);
      if (kQueryStages > 1 && storing >= 0) release_queries(storing);
      other_blocks();

      const int stage = queries.stage(), ending = flags;
      queries.advance();
      bool last = ending & kLastTask;
      if (kQueryStages > 1 && !last) last = !open_task();
      if (kQueryStages > 1 && !last) {
        last_values_and_first_scores(ending & kKeepsKeys);
      } else {
        last_values(ending & kKeepsKeys);
      }
      finish(stage, ending);
      if (last) break;
      storing = stage;
      if constexpr (kQueryStages == 1) {
        release_queries(stage);
        if (!open_task()) break;
        first_scores();
      }
    }
    if (group() == 0) take_turn();
    // The other block of a pair must not find this one gone when it frees the inbox.
    if constexpr (kPaired) mbarrier_wait(empty(kInboxPairs + warp), inbox_parity ^ 1);
    tma_store_wait_read();
  }

 private:
  // The pipeline

  DEVICE bool open_task() {
    mbarrier_wait(full(kQueryPairs + queries.stage()), queries.parity());
    const Task& task = task_in(queries.stage());
    block = uniform(task.begin);
    end = uniform(task.end);
    first_masked = uniform(task.first_masked);
    first_clear = kDealt ? uniform(task.first_clear) : 0;
    flags = uniform(task.flags);
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      ldmatrix(held + 4 * step, own_rows(warp, queries.stage(), step));
    }
    return is_task(flags);
  }

  DEVICE void first_scores() {
    wait_for(kKeyPairs, keys);
    wgmma_fence();
    start_scores();
    take_scores<0>(flags & kKeepsKeys);
  }

  DEVICE void other_blocks() {
    if constexpr (kOverlap) {
      // The tensor cores still read one set of weights while the softmax writes the other.
      Weights spare;
      while (++block < end) {
        step(weights, spare);
        if (++block == end) {
          // Not a plain copy, which ptxas would move out of this branch and into every step.
          const uint32_t zero = uniform(0);
#pragma unroll
          for (int i = 0; i < kKeys / 4; ++i) weights[i] = spare[i] ^ zero;
          break;
        }
        step(spare, weights);
      }
    } else {
#pragma unroll 1
      while (++block < end) step(weights, weights);
    }
  }

  DEVICE void step(const Weights& previous, Weights& next) {
    start_both(previous);
    take_scores<1>(false);
    if constexpr (!kOverlap) take_values(false);
    complete_scores();
    const bool plain = index() < first_careful && index() >= first_plain && !biased();
    const bool kept = plain && softmax.attempt(s, next, p.scale, unit(p));
    if constexpr (kOverlap) take_values(false);
    if (!kept) careful_softmax<false>(next);
    apply_dropout(next);
  }

  template <bool First>
  DEVICE void careful_softmax(Weights& w) {
    apply_masks();
    softmax.update<First>(s, w, o, unit(p));
    first_careful = uniform(softmax.may_attempt(unit(p)) ? first_masked : 0);
    if constexpr (First) {
      // Among widely spread scores the maximum leaps often at first, and a failed attempt is dear.
      constexpr int kWaryKeys = 2048;
      const bool wary = softmax.widely_spread(s, unit(p)) && !at_edge() && !biased();
      first_plain = uniform(wary ? index() + kWaryKeys / kKeys : first_clear);
    }
  }

  DEVICE void last_values_and_first_scores(bool keep_values) {
    start_both(weights);
    take_scores<1>(flags & kKeepsKeys);
    take_values(keep_values);
  }

  DEVICE void last_values(bool keep) {
    if constexpr (!kJoint) wait_for(kValuePairs, values);
    pin(o);
    wgmma_fence();
    start_values(weights);
    take_values(keep);
  }

  // The GEMMs

  DEVICE void start_both(const Weights& previous) {
    wait_for(kKeyPairs, keys);
    if constexpr (!kJoint) wait_for(kValuePairs, values);
    take_turn();
    pin(o);
    wgmma_fence();
    start_scores();
    start_values(previous);
    pass_turn();
  }

  DEVICE void start_scores() {
    const auto q = operand(kQueriesAt + queries.stage() * kQueryBytes + group() * 64 * kRowBytes);
    const auto k = operand(kKeysAt + keys.stage() * kKeyBytes);
#pragma unroll
    for (int step = 0; step < kWidthSteps; ++step) {
      const uint64_t b = k.at(step_offset(step, kKeyPanelBytes));
      if (step < kHeldSteps) {
        Wgmma<Element, kKeys>::rs<0>(s, held + 4 * step, b, step > 0);
      } else {
        Wgmma<Element, kKeys>::ss(s, q.at(step_offset(step, kQueryPanelBytes)), b, step > 0);
      }
    }
    wgmma_commit();
  }

  DEVICE void start_values(const Weights& w) {
    const auto v = operand(kValuesAt + values.stage() * kKeyBytes);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      Wgmma<Element, kWidth>::rs<1>(o, w + 4 * step, v.at(step * 16 * kRowBytes), true);
    }
    wgmma_commit();
  }

  template <int StillRunning>
  DEVICE void take_scores(bool keep_keys) {
    if constexpr (kKeyMask) note = uniform(note_in(keys.stage()));
    wgmma_wait<StillRunning>();
    pin(s);
    if (!keep_keys) kJoint ? keys.advance() : release(kKeyPairs, keys);
    send_own_half();
  }

  DEVICE void take_values(bool keep) {
    wgmma_wait<0>();
    pin(o);
    if (!keep) release(kValuePairs, values);
  }

  // In a pair, each block has multiplied half of the head. Both add the same two numbers, so both
  // go on to the same weights.
  DEVICE void send_own_half() {
    if constexpr (kPaired) {
      const int pair = kInboxPairs + warp, other = half_of_head() ^ 1;
      const uint32_t inbox = shared(kInboxesAt + warp * kInboxBytes + lane() * 16);
      if (elect_one()) mbarrier_expect_tx(full(pair), kInboxBytes);
      mbarrier_wait(empty(pair), inbox_parity ^ 1);
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        st_async(mapa(inbox, other) + 512 * i, s + 4 * i, mapa(full(pair), other));
      }
    }
  }

  DEVICE void add_other_half() {
    if constexpr (kPaired) {
      mbarrier_wait(full(kInboxPairs + warp), inbox_parity);
      inbox_parity ^= 1;
      const uint32_t inbox = shared(kInboxesAt + warp * kInboxBytes + lane() * 16);
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        const float4 x = ld_shared(inbox + 512 * i);
        s[4 * i] += x.x, s[4 * i + 1] += x.y, s[4 * i + 2] += x.z, s[4 * i + 3] += x.w;
      }
      __syncwarp();
      mbarrier_arrive_remote(mapa(empty(kInboxPairs + warp), half_of_head() ^ 1));
    }
  }

  // From scores to logits

  DEVICE void complete_scores() {
    add_other_half();
    if constexpr (kSoftcap) cap(s, p.cap_scale);
  }

  // Which block of the keys is in hand. With a mask over keys, `block` counts visible ones only.
  DEVICE int index() const { return kKeyMask ? Note{note}.index() : block; }
  DEVICE bool biased() const { return kKeyMask && Note{note}.biased(); }
  DEVICE bool at_edge() const {
    return index() >= first_masked || (kDealt && index() < first_clear);
  }

  DEVICE void apply_masks() {
    if constexpr (kKeyMask) add_bias(s, kBiasesAt + Note{note}.slot() * kBiasBytes, p.scale * kLn2);
    if (at_edge()) hide(s, p, task_in(queries.stage()), warp, index());
  }

  DEVICE void apply_dropout(Weights& w) {
#if DROPOUT
    const Task& task = task_in(queries.stage());
    drop(w, task.dropout, task.row + own_row(warp), index() * kKeys + own_column(),
         p.dropout_threshold);
#endif
  }

  DEVICE void finish(int stage, int task_flags) {
    if (task_flags & kHelps) return leave_partial(p, warp, softmax, o);
    const Task& task = task_in(stage);
#pragma unroll 1
    for (int helper = 1, count = uniform(task.helpers); helper <= count; ++helper) {
      fold_partial(p, worker(p) + helper, warp, softmax, o);
    }
    store_result(p, task, warp, stage, softmax, o);
  }

  // Buffers and turns

  DEVICE void wait_for(int pairs, const Ring<kStages>& ring) {
    mbarrier_wait(full(pairs + ring.stage()), ring.parity());
  }

  DEVICE void release(int pairs, Ring<kStages>& ring) {
    const uint32_t freed = empty(pairs + ring.stage());
    kMulticast ? mbarrier_arrive_in_each(freed, cluster_size()) : mbarrier_arrive_warp(freed);
    ring.advance();
  }

  DEVICE void release_queries(int stage) {
    tma_store_wait_read();
    __syncwarp();
    mbarrier_arrive_warp(empty(kQueryPairs + stage));
  }

  // Warpgroups start their GEMMs in rotation. Left alone they fall into step, and then the
  // tensor cores idle through everyone's softmax.
  DEVICE void take_turn() {
    if constexpr (kGroups > 1) bar_sync(1 + group(), 256);
  }

  DEVICE void pass_turn() {
    if constexpr (kGroups > 1) bar_arrive(next_turn, 256);
  }

  DEVICE int group() const { return warp / 4; }

  const Params& p;
  const int warp;
  // Through a shuffle, or ptxas works it out anew between the last wgmma and the handover.
  const int next_turn = uniform(group() + 1 == kGroups ? 1 : group() + 2);
  Ring<kQueryStages> queries;
  Ring<kStages> keys, values;
  uint32_t inbox_parity = 0;
  int storing = -1;  // The stage of queries that the previous task's result is leaving from.
  int block, end, first_clear, first_masked, flags, note;
  int first_plain, first_careful;  // The blocks between are attempted.

  uint32_t held[kHeldSteps ? 4 * kHeldSteps : 1];  // The queries' first columns.
  Scores s;
  Weights weights;
  Output o;
  Softmax softmax;
};

}  // namespace hopper
