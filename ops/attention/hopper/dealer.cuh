// One thread that works out the tasks where that takes tables, and hands them to the loaders.
//
// Tasks of unequal lengths are drawn: a worker that is about to run out takes the next ticket from
// a counter. Which worker does a tile has no bearing on its result. Scratch arrives uncleared, so
// the first block zeroes the counter and raises a flag as in partials.cuh, and whoever draws the
// last ticket lowers it.
#pragma once

#include "packed.cuh"
#include "schedule.cuh"

namespace hopper {

DEVICE Task& dealt_task() { return task_in(kQueryStages); }

// Tickets run through the sequences, and within one through sections of heads whose keys and values
// fit in L2 together. A section's tiles go from the last to the first, which puts long tasks first.
DEVICE Task task_of(const Params& p, int ticket) {
  constexpr int kSectionKeys = (12 << 20) / (4 * kWidth * (kPaired ? 2 : 1));
  const int heads = p.heads.value, tile = p.heads.quotient(ticket);
  Task task{};
#if PACKED
  const Sequence sequence = (&reinterpret_cast<const TileList*>(p.table)->tiles[0])[tile];
  task.batch = sequence.batch;
  task.packed_queries = sequence.queries, task.packed_keys = sequence.keys;
  const int first_tile = sequence.first_tile;
#else
  task.batch = p.tiles_per_head.quotient(tile);
  const int first_tile = task.batch * p.tiles_per_head.value;
#endif
  const uint32_t tiles = (task.queries(p).length + kRows - 1) / kRows, keys = task.keys(p).length;
  const uint32_t keys_in_use = min(keys, uint32_t(p.left) + p.right + 4 * kRows) + 1;
  const uint32_t key_heads = p.heads_per_key_head.quotient(heads);
  const uint32_t section =
      min(max(kSectionKeys / keys_in_use, 1u), key_heads) * p.heads_per_key_head.value;
  uint32_t rest = ticket - first_tile * heads;
  const uint32_t first_head = rest / (section * tiles) * section;
  const uint32_t section_heads = min(section, heads - first_head);
  rest -= first_head * tiles;
  task.head = first_head + rest % section_heads;
  task.row = (tiles - 1 - rest / section_heads) * kRows;
  task.end = max((keys + kKeys - 1) / kKeys, 1u);
  narrow(p, task);
  return task;
}

DEVICE int draw(const Params& p, int tickets, bool first) {
  while (first && ld_acquire(p.flags) != p.token) {
  }
  // Each task is followed by one draw.
  const int drawn = atomicAdd(reinterpret_cast<int*>(p.flags + 1), 1);
  if (drawn == tickets - 1) *p.flags = 0;
  return p.workers + drawn;
}

DEVICE void deal(const Params& p) {
  const int tickets = kPacked ? *p.table * p.heads.value : p.tiles;
  // Both blocks of a pair need the same tasks, so they take every so-manyth ticket.
  const bool counts = p.draws && tickets > p.workers && !kPaired;
  if (counts && blockIdx.y == 0) {
    p.flags[1] = 0;
    st_release(p.flags, p.token);
  }
  Schedule schedule(p);
  int ticket = blockIdx.y;
#pragma unroll 1
  for (uint32_t parity = 0;; parity ^= 1) {
    Task task{};
    if (!kPacked && !p.draws) {
      task = schedule.next();
    } else if (ticket < tickets) {
      task = task_of(p, ticket);
      if (!counts && ticket + p.workers >= tickets) task.flags = kLastTask;
    } else {
      task.flags = kNoTask;
    }
    dealt_task() = task;
    mbarrier_arrive(full(kDealerPair));
    if (task.flags & (kLastTask | kNoTask)) return;
    mbarrier_wait(empty(kDealerPair), parity);
    ticket = counts ? draw(p, tickets, ticket < p.workers) : ticket + p.workers;
  }
}

// A loader's source of tasks.
class Tasks {
 public:
  DEVICE explicit Tasks(const Params& p) : schedule(p) {}

  DEVICE Task next() {
    if constexpr (!kDealt) return schedule.next();
    mbarrier_wait(full(kDealerPair), parity);
    parity ^= 1;
    return dealt_task();
  }

  // Once for each task. The next is dealt when every loader has asked.
  DEVICE void ask_for_next() {
    if constexpr (kDealt) mbarrier_arrive(empty(kDealerPair));
  }

 private:
  Schedule schedule;
  uint32_t parity = 0;
};

}  // namespace hopper
