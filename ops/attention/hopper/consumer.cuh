// A warpgroup that computes: 64 query rows of each of its block's tasks.
//
// One step starts the scores of key block j and the weighted values of block j - 1 together, then
// does the softmax of block j while the tensor cores work for the other warpgroups. The pipeline
// runs on across tasks: a task's last values go with the next one's first scores.
#pragma once

#include "partials.cuh"
#include "softmax.cuh"

namespace hopper {

class Consumer {
 public:
  DEVICE Consumer(const Params& p, int warp) : p(p), warp(warp) {}

  DEVICE void run() {
    if (group() == kGroups - 1) pass_turn();
    open_task();
    first_scores();
    for (;;) {
      add_other_half();
      careful_softmax<true>(weights);
      if (kQueryStages > 1 && storing >= 0) release_queries(storing);
      other_blocks();

      const int stage = queries.stage(), ending = flags;
      const bool last = ending & kLastTask;
      queries.advance();
      if (kQueryStages > 1 && !last) {
        open_task();
        last_values_and_first_scores(ending & kKeepsKeys);
      } else {
        last_values(ending & kKeepsKeys);
      }
      finish(stage, ending);
      if (last) break;
      storing = stage;
      if constexpr (kQueryStages == 1) {
        release_queries(stage);
        open_task();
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

  DEVICE void open_task() {
    mbarrier_wait(full(kQueryPairs + queries.stage()), queries.parity());
    const Task& task = task_in(queries.stage());
    block = uniform(task.begin);
    end = uniform(task.end);
    first_masked = uniform(task.first_masked);
    flags = uniform(task.flags);
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      ldmatrix(held + 4 * step, own_rows(queries.stage(), step));
    }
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
#pragma unroll
          for (int i = 0; i < kKeys / 4; ++i) weights[i] = spare[i];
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
    add_other_half();
    const bool kept = block < first_careful && softmax.attempt(s, next, p.scale);
    if constexpr (kOverlap) take_values(false);
    if (!kept) careful_softmax<false>(next);
  }

  template <bool First>
  DEVICE void careful_softmax(Weights& w) {
    mask_if_needed();
    softmax.update<First>(s, w, o, p.scale);
    first_careful = uniform(softmax.may_attempt(p.scale) ? first_masked : 0);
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
      const int pair = kInboxPairs + warp, other = half() ^ 1;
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
      mbarrier_arrive_remote(mapa(empty(kInboxPairs + warp), half() ^ 1));
    }
  }

  // The edges

  DEVICE void mask_if_needed() {
    if (block < first_masked) return;
    const int first_key = block * kKeys, first_column = first_key + lane() % 4 * 2;
    int limit[2] = {p.key_count - first_column, p.key_count - first_column};
    if (p.causal) {
      const int row = task_in(queries.stage()).row + 16 * warp + lane() / 4;
      limit[0] = min(limit[0], row + 1 - first_column);
      limit[1] = min(limit[1], row + 9 - first_column);
    }
    if (!p.causal && p.key_count - first_key >= kKeys - 16) {
      mask<kKeySteps - 1>(s, limit);
    } else {
      mask<0>(s, limit);
    }
  }

  DEVICE void finish(int stage, int task_flags) {
    if (task_flags & kHelps) return leave_partial(p, warp, softmax, o);
    const Task& task = task_in(stage);
#pragma unroll 1
    for (int helper = 1, count = uniform(task.helpers); helper <= count; ++helper) {
      fold_partial(p, worker(p) + helper, warp, softmax, o);
    }
    // The result leaves through the rows that its queries came in by.
    const float by[2] = {softmax.normaliser(0), softmax.normaliser(1)};
    const auto pair = [&](int i) { return pack(o[2 * i] * by[i % 2], o[2 * i + 1] * by[i % 2]); };
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      stmatrix(own_rows(stage, step), pair(4 * step), pair(4 * step + 1), pair(4 * step + 2),
               pair(4 * step + 3));
    }
    if constexpr (kWidth % 16 != 0) {
      stmatrix(own_rows(stage, kWidth / 16), pair(kWidth / 4 - 2), pair(kWidth / 4 - 1));
    }
    fence_proxy_async();
    const int row = uniform(task.row) + 16 * warp;
    const int head = uniform(task.head), batch = uniform(task.batch);
    __syncwarp();
    if (elect_one()) {
      const uint32_t from = shared(kQueriesAt + stage * kQueryBytes + 16 * warp * kRowBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        tma_store(p.out, from + panel * kQueryPanelBytes, half() * kWidth + panel * kPanel, row,
                  head, batch);
      }
      tma_store_commit();
    }
  }

  // Buffers and turns

  // This lane's address for moving the warp's 16 rows, columns 16 * step onwards, as 8x8 matrices.
  DEVICE uint32_t own_rows(int stage, int step) const {
    const uint32_t offset = swizzled((16 * warp + lane() % 16) * kRowBytes + lane() / 16 * 16);
    return shared(kQueriesAt + stage * kQueryBytes + step * 16 / kPanel * kQueryPanelBytes) +
           (offset ^ step * 16 % kPanel * 2);
  }

  DEVICE void wait_for(int pairs, const Ring<kStages>& ring) {
    mbarrier_wait(full(pairs + ring.stage()), ring.parity());
  }

  DEVICE void release(int pairs, Ring<kStages>& ring) {
    mbarrier_arrive_warp(empty(pairs + ring.stage()));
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
    if constexpr (kGroups > 1) bar_arrive(group() + 1 == kGroups ? 1 : group() + 2, 256);
  }

  DEVICE int group() const { return warp / 4; }
  static DEVICE int lane() { return threadIdx.x % 32; }

  const Params& p;
  const int warp;
  Ring<kQueryStages> queries;
  Ring<kStages> keys, values;
  uint32_t inbox_parity = 0;
  int storing = -1;  // The stage of queries that the previous task's result is leaving from.
  int block, end, first_masked, first_careful, flags;

  uint32_t held[kHeldSteps ? 4 * kHeldSteps : 1];  // The queries' first columns.
  Scores s;
  Weights weights;
  Output o;
  Softmax softmax;
};

}  // namespace hopper
