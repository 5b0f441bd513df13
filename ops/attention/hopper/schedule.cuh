// Which tasks a worker (a block, or a pair of blocks) does, where that is fixed in advance.
//
// A tile is kRows queries of one head, or twice that for twins. The first `shared_tiles` tiles are
// laid end to end, key block by key block, and cut into equal shares, so a tile's keys may be split
// among neighbours. The other tiles are dealt out whole, `run` at a time.
#pragma once

#include "key_mask.cuh"

namespace hopper {

// Leaves a task only the blocks that some row of it sees. If there is none, one that is wholly
// hidden stays, so that the rows get a result.
DEVICE void narrow(const Params& p, Task& task) {
  const int position = task.position(p);
  task.first_masked = task.keys(p).length / kKeys;
  if (p.banded) {
    const int end = max(position + kRows - 1 + p.right, 0) / kKeys + 1;
    task.end = max(min(task.end, end), task.begin + 1);
    task.first_masked = min(task.first_masked, max(position + 1 + p.right, 0) / kKeys);
  }
#if DEALT
  task.begin = min(max(task.begin, max(position - p.left, 0) / kKeys), task.end - 1);
  task.first_clear = (max(position + kRows - 1 - p.left, 0) + kKeys - 1) / kKeys;
#endif
  if constexpr (kKeyMask) KeyTable(p, task).narrow(p, task);
}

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
    // Causal tiles alternate between the longest and the shortest left, so runs of two are level.
    if (p.banded) index = index % 2 ? index / 2 : tiles_per_head - 1 - index / 2;
    task.row = (twins() ? 2 * index + cluster_rank() : index) * kRows;
    narrow(p, task);
    return task;
  }

 private:
  DEVICE int share_start(int worker) const {
    return worker * p.share + min(worker, p.longer_shares);
  }

  const Params& p;
  int position, share_end, whole_tile;
};

}  // namespace hopper
