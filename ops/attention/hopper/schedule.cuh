// Which tasks a worker (a block, or a pair of blocks) does, and the warps that load them.
//
// A tile is kRows queries of one head. The first `shared_tiles` tiles are laid end to end, key
// block by key block, and cut into equal shares, so a tile's keys may be split among neighbours.
// The other tiles are dealt out whole, `run` at a time.
#pragma once

#include "layout.cuh"

namespace hopper {

class Schedule {
 public:
  DEVICE explicit Schedule(const Params& p)
      : p(p),
        position(share_start(worker(p))),
        share_end(share_start(worker(p) + 1)),
        whole_tile(p.shared_tiles + worker(p) * p.run) {}

  // Every worker has at least one task, and the last one says so.
  DEVICE Task next() {
    const int blocks = p.key_blocks.value;
    Task task{0, blocks};
    int tile;
    if (position < share_end) {
      tile = p.key_blocks.quotient(position);
      const int tile_start = tile * blocks;
      task.begin = position - tile_start;
      task.end = min(blocks, share_end - tile_start);
      position = tile_start + task.end;
      if (task.begin > 0) {
        task.flags = kHelps;
      } else {
#pragma unroll 1
        while (share_start(worker(p) + 1 + task.helpers) < tile_start + blocks) ++task.helpers;
      }
    } else {
      tile = whole_tile++;
      if (((whole_tile - p.shared_tiles) & (p.run - 1)) == 0) whole_tile += (p.workers - 1) * p.run;
    }
    if (position >= share_end && whole_tile >= p.tiles) task.flags |= kLastTask;

    const int tiles_per_head = p.tiles_per_head.value;
    const int head = p.tiles_per_head.quotient(tile);
    int index = tile - head * tiles_per_head;
    if (blocks == 1 && position < share_end && index + 1 < tiles_per_head) task.flags |= kKeepsKeys;
    task.batch = p.heads.quotient(head);
    task.head = head - task.batch * p.heads.value;
    task.first_masked = p.key_count / kKeys;
    // Causal tiles alternate between the longest and the shortest left, so runs of two are level.
    if (p.causal) index = index % 2 ? index / 2 : tiles_per_head - 1 - index / 2;
    task.row = index * kRows;
    if (p.causal) {
      task.end = min(task.end, (task.row + kRows - 1) / kKeys + 1);
      task.first_masked = min(task.first_masked, (task.row + 1) / kKeys);
    }
    return task;
  }

 private:
  DEVICE int share_start(int worker) const {
    return worker * p.share + min(worker, p.longer_shares);
  }

  const Params& p;
  int position, share_end, whole_tile;
};

DEVICE void load_tile(uint32_t to, int panel_bytes, const CUtensorMap& map, uint32_t barrier,
                      int row, int head, int batch) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    tma_load(to + panel * panel_bytes, map, barrier, half() * kWidth + panel * kPanel, row, head,
             batch);
  }
}

// One thread. Each tile of queries travels with its task.
DEVICE void load_queries(const Params& p) {
  Schedule schedule(p);
  for (Ring<kQueryStages> ring;; ring.advance()) {
    const Task task = schedule.next();
    mbarrier_wait(empty(kQueryPairs + ring.stage()), ring.parity() ^ 1);
    task_in(ring.stage()) = task;
    griddepcontrol_wait();
    mbarrier_expect_tx(full(kQueryPairs + ring.stage()), kQueryBytes);
    load_tile(shared(kQueriesAt + ring.stage() * kQueryBytes), kQueryPanelBytes, p.q,
              full(kQueryPairs + ring.stage()), task.row, task.head, task.batch);
    if (task.flags & kLastTask) return;
  }
}

// One thread for the keys and one for the values; or, when they share barriers, one for both.
DEVICE void load_blocks(const Params& p, const CUtensorMap& map, int buffers, int pairs) {
  Schedule schedule(p);
  Ring<kStages> ring;
  for (int previous = 0; !(previous & kLastTask);) {
    const Task task = schedule.next();
    const int head = p.heads_per_key_head.quotient(task.head);
    griddepcontrol_wait();
#pragma unroll 1
    for (int block = previous & kKeepsKeys ? task.end : task.begin; block < task.end; ++block) {
      mbarrier_wait(empty(pairs + ring.stage()), ring.parity() ^ 1);
      const uint32_t arrived = full(pairs + ring.stage());
      const auto load = [&](const CUtensorMap& from, int to) {
        load_tile(shared(to + ring.stage() * kKeyBytes), kKeyPanelBytes, from, arrived,
                  block * kKeys, head, task.batch);
      };
      mbarrier_expect_tx(arrived, kJoint ? 2 * kKeyBytes : kKeyBytes);
      load(map, buffers);
      if constexpr (kJoint) load(p.v, kValuesAt);
      ring.advance();
    }
    previous = task.flags;
  }
}

}  // namespace hopper
