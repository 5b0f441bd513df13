// The thread that takes shares of the work, cuts them into steps and loads their tiles by TMA.
// The other warps know nothing of the schedule but the Step and Block records that it leaves them.
#pragma once

#include "../../dropout.h"
#include "work.cuh"

namespace backward {

struct Params {
  CUtensorMap q, d_out, k, v, dk, dv, dq;
  Work work;
  const char* statistics;
  float4* sums;
  float* partials;
  const uint32_t* visible;  // [batch][key head][block][kKeys / 32], with a mask.
  int* taken;               // Counts the shares that were taken after each worker's first.
  const MaskElement* mask;
  const int32_t* seed;
  int64_t mask_strides[3];  // Batch, head and key.
  int private_sums;         // Each worker reuses sums of its own, which so stay in L2.
  float scale;
  float softcap;
  uint32_t dropout_threshold;
  float dropout_scale;
};

// It lives in shared memory, as its thread has no registers to spare.
class Loader {
 public:
  static DEVICE Loader& start(const Params& p) {
    Loader& loader = get();
    loader.steps = {}, loader.keys = {};
    loader.opened = 0;
    loader.stopped = false;
    loader.steps_left = 0;
    loader.take(p, blockIdx.x);
    return loader;
  }

  static DEVICE Loader& get() { return *reinterpret_cast<Loader*>(shared_memory + kLoaderAt); }

  DEVICE bool running() const { return !stopped; }

  DEVICE void issue(const Params& p) {
    const int stage = steps.stage();
    const uint32_t parity = steps.parity(), arrived = full(kStepPairs + stage);
    steps.advance();

    const bool opens = steps_left == 0;
    if (opens) open_block(p);
    mbarrier_wait(empty(kStepPairs + stage), parity ^ 1);
    if (stopped) {
      step_in(stage).flags = kStop;
      return mbarrier_arrive(arrived);
    }
    const Work& w = p.work;
    const int head = unit.kv_head * w.group + member;
    const int number = unit.sequence.first_tile(w) + head * w.tiles.value + tile;
    const Step step = describe(p, head, number);
    step_in(stage) = step;
    if (step.flags & kHidden) {
      mbarrier_arrive(arrived);
    } else {
      mbarrier_expect_tx(arrived, 2 * kQueryBytes + kStatisticsBytes);
      load<kQueryPanelBytes>(kQueriesAt + stage * kQueryBytes, p.q, arrived, step.place);
      load<kQueryPanelBytes>(kGradientsAt + stage * kQueryBytes, p.d_out, arrived, step.place);
      bulk_load(shared(kStatisticsAt + stage * kStatisticsBytes),
                p.statistics + int64_t{number} * kStatisticsBytes, kStatisticsBytes, arrived);
    }
    if (opens && !(step.flags & kHidden)) load_keys(p);
    advance(w);
  }

 private:
  // Workers share tiles in L2 only if they reach them at about the same time. Blocks that see the
  // same queries do so by going tile by tile, and those of a sliding window head by head.
  DEVICE void advance(const Work& w) {
    --steps_left;
    if (kBanded && w.sliding) {
      tile += tile_stride;
      if (tile == last_tile + tile_stride) tile = first_tile, ++member;
    } else if (++member == w.group) {
      member = 0, tile += tile_stride;
    }
  }

  DEVICE Step describe(const Params& p, int head, int number) const {
    const Work& w = p.work;
    Step step{block_flags | (steps_left == 1 ? kLastStep : 0)};
    step.place = unit.sequence.query(head, tile * kRows);
    step.sums = number;
    if constexpr (kBanded) {
      step.diagonal = first_key - shift(w) - tile * kRows;
      if (step.diagonal + kKeys - 1 > w.right || step.diagonal - (kRows - 1) < -w.left) {
        step.flags |= kCrossed;
      }
    }
    if constexpr (kOwned) {
      step.flags |= (tile >= visited_end ? kFirstVisit : 0) | (tile < next_begin ? kLastVisit : 0);
      if (p.private_sums) step.sums = (blockIdx.x * w.group + member) * w.tiles.value + tile;
    }
    if constexpr (kDropout) {
      const auto bits =
          opbuild::attention::DropoutBits::of(p.seed, unit.sequence.index * w.heads.value + head);
      step.counter = bits.counter(tile * kRows, first_key);
      step.salt = bits.salt;
    }
    return step;
  }

  DEVICE void take(const Params& p, int share) {
    const Work& w = p.work;
    ordinal = 0;
    stopped = share >= w.shares;
    if (stopped) return;
    part = 0, first_partial = -1;
    if (share >= w.whole_units) {
      share -= w.whole_units;
      first_partial = share * w.unit_blocks.value;
      part = w.parts.peel(share);
      share += w.whole_units;
    }
    unit = Unit::numbered(w, share);
  }

  DEVICE void open_block(const Params& p) {
    const Work& w = p.work;
#pragma unroll 1
    while (!stopped && ordinal == unit.blocks) take(p, gridDim.x + atomicAdd(p.taken, 1));
    if (stopped) return;
    const int index = unit.first_block + ordinal * unit.block_stride;
    first_key = index * kKeys;
    Block& block = block_number(opened++);
    block.place = unit.sequence.key(unit.kv_head, first_key);
    block.partial = first_partial < 0 ? -1 : first_partial + ordinal;
    block_flags = find_visible(p, block, index) ? 0 : kHidden;
    choose_tiles(w, index);
    ++ordinal;
  }

  DEVICE void load_keys(const Params& p) {
    const Place place = unit.sequence.key(unit.kv_head, first_key);
    if constexpr (kKeyStages == 1) {
#pragma unroll
      for (int column = 0; column < kWidth; column += kPanel) {
        prefetch_box(p.k, column, place);
        prefetch_box(p.v, column, place);
      }
    }
    const int stage = keys.stage();
    mbarrier_wait(empty(kKeyPairs + stage), keys.parity() ^ 1);
    mbarrier_expect_tx(full(kKeyPairs + stage), 2 * kKeyBytes);
    load<kKeyPanelBytes>(kKeysAt + stage * kKeyBytes, p.k, full(kKeyPairs + stage), place);
    load<kKeyPanelBytes>(kValuesAt + stage * kKeyBytes, p.v, full(kKeyPairs + stage), place);
    keys.advance();
  }

  DEVICE bool find_visible(const Params& p, Block& block, int index) const {
    const int64_t head = unit.sequence.index * p.work.kv_heads.value + unit.kv_head;
    uint32_t any = 0;
#pragma unroll
    for (int i = 0; i < kKeys / 32; ++i) {
      const int present = max(0, unit.sequence.kv_len - first_key - 32 * i);
      any |= block.visible[i] =
          kMasked ? p.visible[(head * unit.sequence.blocks() + index) * (kKeys / 32) + i]
                  : __funnelshift_lc(~0u, 0, present);
    }
    return any;
  }

  DEVICE void choose_tiles(const Work& w, int index) {
    const int tiles = (unit.sequence.q_len + kRows - 1) / kRows;
    // The first tile that sees `key` or a later one, and the tile after the last to see an earlier.
    const auto begin_at = [&](int key) {
      return kBanded ? min(max(key - shift(w) - w.right, 0) / kRows, tiles) : 0;
    };
    const auto end_at = [&](int key) {
      return kBanded ? min((max(key - shift(w) + w.left, 0) + kRows - 1) / kRows, tiles) : tiles;
    };
    int begin = begin_at(first_key), end = end_at(first_key + kKeys);
    if constexpr (kOwned) {
      // Every tile needs a first and a last visit, even one that sees no key.
      const bool first = index == 0, last = index == unit.blocks - 1;
      visited_end = first ? 0 : end_at(first_key);
      next_begin = last ? tiles : begin_at(first_key + kKeys);
      if (first) begin = 0;
      if (last) end = tiles;
    }
    int stride = 1, count = end - begin;
    if (first_partial >= 0) {
      stride = w.parts.value;
      const int before = w.parts.quotient(begin + stride - 1 - part);
      count = w.parts.quotient(end + stride - 1 - part) - before;
      begin = before * stride + part;
    }
    // Causal blocks stay in step if the long ones all start from the last tile, and the short ones
    // all finish there.
    const bool falling = ordinal % 2 == 0 && !w.sliding;
    first_tile = begin, last_tile = begin + (count - 1) * stride;
    tile = falling ? last_tile : first_tile;
    tile_stride = falling ? -stride : stride;
    member = 0;
    steps_left = count * w.group;
    if (count <= 0 || (!kOwned && block_flags)) steps_left = 1, block_flags = kHidden | kEmpty;
  }

  DEVICE int shift(const Work& w) const {
    return w.lower_right ? unit.sequence.kv_len - unit.sequence.q_len : 0;
  }

  template <int PanelBytes>
  static DEVICE void load(int to, const CUtensorMap& map, uint32_t barrier, const Place& place) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      load_box(shared(to + panel * PanelBytes), map, barrier, panel * kPanel, place);
    }
  }

  Ring<kStages> steps;
  Ring<kKeyStages> keys;
  int opened, stopped;
  // The share.
  Unit unit;
  int part, first_partial, ordinal;
  // The block.
  int first_key, block_flags, first_tile, last_tile, tile_stride, visited_end, next_begin;
  // The step.
  int steps_left, tile, member;
};
static_assert(sizeof(Loader) <= kLoaderBytes);

}  // namespace backward
