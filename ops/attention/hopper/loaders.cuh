// The threads that load each task's queries, keys and values by TMA.
#pragma once

#include "dealer.cuh"

namespace hopper {

DEVICE void load_tile(uint32_t to, int panel_bytes, const CUtensorMap& map, uint32_t barrier,
                      Place from) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    load_box(to + panel * panel_bytes, map, barrier, half_of_head() * kWidth + panel * kPanel,
             from);
  }
}

// One thread. Each tile of queries travels with its task.
DEVICE void load_queries(const Params& p) {
  Tasks tasks(p);
  for (Ring<kQueryStages> ring;; ring.advance()) {
    const Task task = tasks.next();
    tasks.ask_for_next();
    const uint32_t arrived = full(kQueryPairs + ring.stage());
    mbarrier_wait(empty(kQueryPairs + ring.stage()), ring.parity() ^ 1);
    task_in(ring.stage()) = task;
    if (!is_task(task.flags)) return mbarrier_arrive(arrived);
    griddepcontrol_wait();
#if DROPOUT
    task_in(ring.stage()).dropout =
        opbuild::attention::DropoutBits::of(p.seed, task.batch * p.heads.value + task.head);
#endif
    mbarrier_expect_tx(arrived, kQueryBytes);
    load_tile(shared(kQueriesAt + ring.stage() * kQueryBytes), kQueryPanelBytes, p.q, arrived,
              place(task.row, task.head, task.batch, task.queries(p)));
    if (task.flags & kLastTask) return;
  }
}

DEVICE void load_block(const Params& p, const CUtensorMap& map, int buffers, int stage,
                       uint32_t barrier, Place from) {
  const uint32_t to = shared(buffers + stage * kKeyBytes);
  constexpr int kToValues = kValuesAt - kKeysAt;
  if (twins()) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      tma_load_multicast(to + cluster_rank() * kToValues + panel * kKeyPanelBytes,
                         (&p.k)[cluster_rank()], barrier, 0b11, panel * kPanel, from.row, from.head,
                         from.batch);
    }
  } else {
    load_tile(to, kKeyPanelBytes, map, barrier, from);
    if constexpr (kJoint) load_tile(to + kToValues, kKeyPanelBytes, p.v, barrier, from);
  }
}

// One thread for the keys and one for the values; or, when they share barriers, one for both.
DEVICE void load_blocks(const Params& p, const CUtensorMap& map, int buffers, int pairs) {
  // A task is asked for as late as still hides the wait for its queries: an early draw is a blind
  // one.
  constexpr int kLead = 2;
  const bool with_biases = kKeyMask && buffers == kKeysAt;
  Tasks tasks(p);
  Ring<kStages> ring;
  for (int previous = 0; !(previous & kLastTask);) {
    const Task task = tasks.next();
    if (!is_task(task.flags)) break;
    const int head = p.heads_per_key_head.quotient(task.head);
    const Place first = place(0, head, task.batch, task.keys(p));
    const int begin = previous & kKeepsKeys ? task.end : task.begin;
    const KeyTable table(p, task);
    if (task.end - begin <= kLead) tasks.ask_for_next();
    griddepcontrol_wait();
#pragma unroll 1
    for (int block = begin; block < task.end; ++block) {
      const Note note = kKeyMask ? table.note(block) : Note{};
      const int row = first.row + (kKeyMask ? note.index() : block) * kKeys;
      mbarrier_wait(empty(pairs + ring.stage()), ring.parity() ^ 1);
      const uint32_t arrived = full(pairs + ring.stage());
      const int slot = ring.stage() + kStages * ring.parity();
      if (with_biases) note_in(ring.stage()) = note.in_slot(slot).bits;
      mbarrier_expect_tx(arrived, (kJoint ? 2 : 1) * kKeyBytes + with_biases * kBiasBytes);
      load_block(p, map, buffers, ring.stage(), arrived, {row, first.head, first.batch});
      if (with_biases) {
        bulk_load(shared(kBiasesAt + slot * kBiasBytes), table.bias(note.index()), kBiasBytes,
                  arrived);
      }
      ring.advance();
      if (task.end - block == kLead + 1) tasks.ask_for_next();
    }
    previous = task.flags;
  }
  // A twin must not find this block gone when it frees a stage.
#pragma unroll 1
  for (int left = twins() ? kStages : 0; left; --left, ring.advance()) {
    mbarrier_wait(empty(pairs + ring.stage()), ring.parity() ^ 1);
  }
}

}  // namespace hopper
